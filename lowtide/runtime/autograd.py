"""The autograd function that stands for a compiled graph in the user's autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import (
    can_be_called_early,
    graph_is_kept,
    is_view,
    is_wanted,
    replace_saved_tensors,
    without_autocast,
)
from lowtide.compat.batching import is_batched, one_at_a_time
from lowtide.compat.ddp import active_ddp
from lowtide.compat.subclass import without_subclass_functions
from lowtide.compat.unwrapping import Plain
from lowtide.graph.intrinsics import cut_of, eager_reads_of
from lowtide.hosting.tensor import Hosted
from lowtide.passes.backward.deliveries import order_of_arrival
from lowtide.runtime.arrivals import Arrivals, are_awaited, baton, chained
from lowtide.runtime.lists import Listing
from lowtide.runtime.program import Program
from lowtide.runtime.recipe import Recipe
from lowtide.runtime.repeat import Repeat
from lowtide.runtime.saved import Saved
from lowtide.runtime.taps import tapped

# That of the call which is on its way through AOTAutograd's wrapper.
_repeat: ContextVar[Repeat] = ContextVar("repeat")


class Differentiable:
    """A program as its caller sees it. `unwrap` gives the graph's inputs from the caller's."""

    def __init__(self, program: Program, recipe: Recipe, unwrap: Callable[[Sequence[Any]], list[Any]]) -> None:
        self.recipe, convention = recipe, recipe.convention
        self.program, self.returns, self.parts, self.unwrap = program, convention.returns, convention.parts, unwrap
        self.trained = self.parts.owners(order_of_arrival(program.joint.graph))
        cut = cut_of(program.joint.graph)
        reads = cut and eager_reads_of(cut)
        assert reads
        self.saved_inputs, self.saved_outputs = self.parts.wrappers_of([*reads.inputs, *reads.indirect], reads.outputs)
        allowed, limited = program.options.allows("stream"), program.options.has_limit
        self._listing = Listing(recipe, is_allowed=allowed, has_limit=limited, has_break=program.has_break)

    @cached_property
    def without_backward(self) -> Program:
        return self.program.without_backward()

    def __call__(self, args: list[Any]) -> tuple[Any, ...]:
        trained = [args[index] for index in self.trained]
        is_awaited = are_awaited(trained, is_sharded=bool(self.program.callers.sharded))
        return Lowtide.apply(self, chained(self.trained, trained) if is_awaited else None, *args)

    def call_through(self, wrapper: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
        """`wrapper` is AOTAutograd's around this object. It writes to the inputs, and takes the views among outputs."""
        inputs = [*self.recipe.in_eager.lifted, *args]
        with torch.enable_grad():
            repeat = Repeat(self._listing, inputs)
        token = _repeat.set(repeat)
        try:
            outputs = wrapper(*args)
        finally:
            _repeat.reset(token)
        repeat.call.after_forward()
        if len(self.recipe.parents) < 2:
            return outputs
        # The graph may have switched gradients off, and a lazy output would take a look at its history for a user's.
        with torch.enable_grad(), without_subclass_functions():
            return tapped(repeat, inputs, outputs)

    def steady(self, args: Sequence[Any]) -> frozenset[int]:
        """The graph's inputs that may count as saved. Under DDP no weight is updated between forward and backward."""
        weights = [] if active_ddp() is None else [at for at in self.trained if isinstance(args[at], nn.Parameter)]
        return frozenset(self.parts.within(weights))


class Lowtide(torch.autograd.Function):
    """With a `chain`, the gradients reach the inputs through that."""

    @staticmethod
    def forward(ctx: Any, graph: Differentiable, chain: Tensor | None, *args: Any) -> tuple[Any, ...]:
        returns, inputs = graph.returns, graph.unwrap(args)
        ctx.repeat = _repeat.get()
        program = graph.without_backward if ctx.repeat.call.saves_nothing else graph.program
        assert program.returns
        step, run = program.prepare(args, inputs)
        runner = run.runner if chain is None else run.runner.overlapping(graph.steady(args))
        sizes, count = runner.sizes_for(run.sizes), program.returns.count
        results = runner.forward(list(inputs), sizes)
        if step.ledger:
            step.ledger.held.note(results)
        outputs, saved = graph.parts.outputs(results[:count]), results[count:]
        if runner.halves.shared and program.calls > 1:
            step.copies_for(program).share(saved, runner.halves.shared, inputs)
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.runner, ctx.sizes, ctx.step = graph, runner, sizes, weakref.ref(step)
        for index, position in runner.halves.offloaded.items():
            if args[owner := graph.parts.owners([position])[0]] is inputs[position]:
                ctx.repeat.use_home(owner, saved[index], inputs[position].device)
        ctx.chain_device = None if chain is None else chain.device
        ctx.tensor_positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        for index, output in enumerate(outputs):
            # Autograd forbids in-place changes to a view that a custom function returns. Eager allows them, so detach.
            if isinstance(output, Tensor) and index not in returns.aliases and is_view(output):
                outputs[index] = output.detach()
        subclasses = [*(args[at] for at in graph.saved_inputs), *(outputs[at] for at in graph.saved_outputs)]
        ctx.saved = Saved(ctx, runner.halves, saved, inputs, results, subclasses)
        run.saved = weakref.ref(ctx.saved)
        outputs = [returns.wrap(index, output) for index, output in enumerate(outputs)]
        ctx.mark_non_differentiable(*(outputs[i] for i in returns.non_differentiable if isinstance(outputs[i], Tensor)))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        graph, runner, nothing = ctx.graph, ctx.runner, (None,) * len(ctx.needs_input_grad)
        given = [gradients[index] for index in graph.returns.with_tangent]
        reached = {at: gradients[at] for at in graph.returns.with_tangent if gradients[at] is not None}
        if not reached:
            return nothing
        if step := ctx.step():
            step.has_backward = True
        if ctx.saved is None or ctx.repeat.is_needed(reached):
            return _through_a_repeat(ctx, reached)
        leaves_entries = not graph_is_kept() and ctx.repeat.spend(reached)
        tangents = graph.parts.tangents(given)
        graph.program.saw_tangents(frozenset(at for at, tangent in enumerate(tangents) if tangent is not None))
        saved, is_intact = ctx.saved.take(ctx), ctx.saved.is_intact
        if leaves_entries:
            ctx.saved = None

        def for_one_item(tangents: Sequence[Any]) -> Sequence[Any]:
            results = runner.backward(list(saved), tangents, {}, ctx.sizes, kept=True, is_intact=is_intact)
            return graph.parts.gradients(results)

        with without_autocast():
            if any(map(is_batched, tangents)):  # loops, writes in place and generated kernels have no batched form
                return None, None, *one_at_a_time(for_one_item, tangents)
            nodes = _accumulators(ctx) if ctx.chain_device is None else None
            results = runner.backward(saved, tangents, nodes, ctx.sizes, kept=graph_is_kept(), is_intact=is_intact)
        if ctx.chain_device is None:
            return None, None, *graph.parts.gradients(results)
        return None, baton(Arrivals(results, graph.parts), ctx.chain_device), *nothing[2:]


def _through_a_repeat(ctx: Any, tangents: Mapping[int, Tensor]) -> tuple[Any, ...]:
    """What the plan saved is freed first, so any later backward comes this way too."""
    if ctx.saved is not None:
        ctx.saved = None
        replace_saved_tensors(ctx, lambda: None)
    edges = ctx.next_functions[-len(ctx.tensor_positions) :]  # a chain's comes first
    wanted = [at for at, (node, _) in zip(ctx.tensor_positions, edges, strict=True) if is_wanted(node)]
    found = ctx.repeat.for_inputs(tangents, wanted)
    if not graph_is_kept():
        ctx.repeat.spend(tangents)
    results = [found.get(at) for at in range(len(ctx.needs_input_grad) - 2)]
    if ctx.chain_device is None:
        return None, None, *results
    return None, baton(Arrivals(results, Plain()), ctx.chain_device), *[None] * len(results)


def _accumulators(ctx: Any) -> dict[int, Any]:
    """The nodes through which backward can add into an existing `.grad`, by the position of their inputs."""
    addable = ctx.runner.addable
    edges = dict(zip(ctx.tensor_positions, ctx.next_functions, strict=True)) if addable else {}
    nodes = {at: edges[owner][0] for at, owner in zip(addable, ctx.graph.parts.owners(addable), strict=True)}
    return {position: node for position, node in nodes.items() if can_be_called_early(node, (Tensor, Hosted))}
