"""A plan, ready to run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.borrowing import only_reading
from lowtide.compat.symbolic import undisturbed
from lowtide.cost.estimate import Model
from lowtide.errors import warn_once
from lowtide.execute.arena import Arena
from lowtide.execute.codegen import Runnable
from lowtide.execute.driver import runnable
from lowtide.execute.hollow import hollow
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Hosting, Value
from lowtide.graph.sizes import Sizes, concrete
from lowtide.graph.validate import InvalidGraphError, validate_alone
from lowtide.options import Options
from lowtide.passes.backward.deliveries import delivering
from lowtide.passes.backward.existing_gradients import adding_into
from lowtide.passes.backward.halves import halves_of
from lowtide.passes.backward.tangents import specialised
from lowtide.passes.defer_scale import loss_tangent
from lowtide.passes.host.propose import with_hosted_moved
from lowtide.passes.host.results import with_gradients_moved
from lowtide.passes.loops.last import with_last_part_written_out, with_last_rows
from lowtide.remarks import Refusal, note_refusal
from lowtide.runtime.saved import modified
from lowtide.runtime.seldom import lean_backward
from lowtide.search.placing import PlacedPlan
from lowtide.search.planner import Plan

# Adding into an existing `.grad` takes another compiled backward, which a smaller gradient is not worth.
_WORTH_ADDING_BYTES = 64 << 10
# What a reserve may hold: this share of the working memory, or these bytes if that is more.
_RESERVE_SHARE, _RESERVE_BYTES = 0.01, 64 << 10
# The same share for what it takes to finish the gradients during the last part of a batch.
_LAST_PART_SHARE = 0.05
# A plan that works in under this share of the unrewritten memory has a saving that a second search is worth.
_WORTH_KEEPING = 0.7

_INEXACT = (
    "backward started from a gradient that is not finite, and cannot run again without defer_scale. Where eager's "
    'gradients would be 0, these are NaN; disable=["defer_scale"] gives eager\'s.'
)
_ALL_AT_ONCE = (
    "the gradients arrive together: finishing them one by one, during the batch's last part, would take more memory"
)


class Runner:
    """`expected` are the positions of the tangents that the plan is for. `is_guess` says that none was seen."""

    def __init__(
        self, plan: Plan, original: Graph, expected: frozenset[int], options: Options, *, has_data: bool, is_guess: bool
    ) -> None:
        self.has_data = has_data
        self.addable: list[int] = []
        # A wrong guess is corrected at the next forward. Until then, backward should not lose what the plan saves.
        self._stays_lean = is_guess and has_data and plan.estimate.working < _WORTH_KEEPING * plan.before.working
        self.plan, self.expected, self._original, self._options = plan, expected, original, options
        self._has_arena = has_data and isinstance(plan, PlacedPlan)
        self._backwards: dict[Any, Runnable] = {}
        self._written = [position for position, value in enumerate(original.inputs) if value in original.written]
        cut = cut_of(original)
        if cut is None:
            self._forward, self._promised = self._runnable(plan.graph, options, is_step=True), original.outputs
            return
        scale = loss_tangent(plan.graph) if any(each.rule == "defer_scale" for each in plan.rewrites) else None
        # The position of the deferred tangent, which backward checks for being finite. Not on a GPU, where reading it
        # would wait for the device.
        self._scale = cut.values.index(scale) if has_data and scale and scale.device.type == "cpu" else None
        self._lean: dict[Any, Runnable | None] = {}
        self._overlapping: dict[frozenset[int], tuple[Runner | None, Refusal | None]] = {}
        self._shortened = next((op.target for op in plan.graph.ops if getattr(op.target, "leaves_last", False)), None)
        self.halves = halves_of(plan.graph, original, _room(plan, options), wants_reserve=self._scale is not None)
        self._forward = self._runnable(_verified(self.halves.forward, original), options, is_step=True)
        self._promised, self._tangents = cut.args, cut.values
        backward = _verified(self.halves.backward, original)
        self._overwritten = [index for index, value in enumerate(self.halves.saved) if value in backward.written]
        self._overwritten = [index for index in self._overwritten if self.halves.saved[index] in self.halves.owned]
        self.addable = [
            position
            for position, gradient in enumerate(backward.outputs[: len(original.inputs)])
            if isinstance(gradient, Value) and backward.nbytes(gradient) >= _WORTH_ADDING_BYTES
        ]

    def overlapping(self, steady: frozenset[int]) -> Runner:
        """The same plan, for a backward whose gradients are awaited. The inputs at `steady` stay as they are."""
        if steady not in self._overlapping:
            with undisturbed():
                self._overlapping[steady] = self._with_last_part(steady)
        runner, refusal = self._overlapping[steady]
        if refusal:
            note_refusal(refusal)
        return runner or self

    def sizes_for(self, sizes: Sizes) -> Sizes:
        return with_last_rows(self._shortened, sizes) if self._shortened else sizes

    def forward(self, args: list[Any], sizes: Sizes) -> list[Any]:
        """The graph's outputs, and after them what is saved for backward."""
        with only_reading(args, self._written):
            results = self._forward_in_arena(args, sizes) if self._has_arena else list(self._forward(args, sizes))
        if self.plan.rewrites:
            for index, value in enumerate(self._promised):
                if isinstance(value, Value) and value.rank > 1:  # the code after this graph was traced for its strides
                    results[index] = _with_strides_of(value, results[index], sizes)
        return results

    def backward(
        self,
        saved: list[Any],
        tangents: Sequence[Any],
        accumulators: dict[int, Any] | None,
        sizes: Sizes,
        *,
        kept: bool,
        is_intact: bool,
    ) -> Any:
        """Takes the saved values out of `saved`. Gradients at the positions of `accumulators` go to those nodes.

        If `accumulators` is None, the gradients are awaited one by one, and the result may be `Paused`.
        `is_intact` says that the tensors that the reserve borrowed are as forward read them.
        """
        arena = saved.pop() if self._has_arena else None
        present = frozenset(position for position, tangent in enumerate(tangents) if tangent is not None)
        saved += [_with_strides_of(self._tangents[index], tangents[index], sizes) for index in sorted(present)]
        if present != self.expected:
            if not is_intact:
                raise modified(
                    "an input, from which forward must be repeated for an output that got no gradient so far"
                )
            if self._stays_lean and (run := self._lean_backward(present, sizes)):
                return run(saved, sizes)
            accumulators = {}
        elif self._scale is not None and not math.isfinite(tangents[self._scale].item()):
            if is_intact and (run := self._lean_backward(present, sizes)):
                return run(saved, sizes)
            warn_once("not finite", _INEXACT)
        if kept and present == self.expected:
            for index in self._overwritten:
                saved[index] = saved[index].clone()
        saved += (accumulators or {}).values()
        pauses = accumulators is None and self.has_data and arena is None
        key = present, tuple(accumulators or ()), kept, pauses
        if key not in self._backwards:
            with undisturbed():
                self._backwards[key] = self._build_backward(*key)
        # a kept graph needs all its saved tensors again, so backward cannot reuse their slots
        if arena is None or kept:
            return self._backwards[key](saved, sizes)
        with arena.serving():
            return list(map(arena.moved_out, self._backwards[key](saved, sizes)))

    def _runnable(self, graph: Graph, options: Options, *args: Any, **kwargs: Any) -> Runnable:
        """A reserve, or a plan that was given up, has no transfers yet."""
        graph = with_hosted_moved(graph.but(hosting=Hosting(self._original.hosting.inputs)), options.executor)
        return (runnable if self.has_data else hollow)(graph, options, *args, **kwargs)

    def _with_last_part(self, steady: frozenset[int]) -> tuple[Runner | None, Refusal | None]:
        plan = self.plan
        if not self.has_data or self._has_arena or plan.graph.hosting:
            return None, None
        if (graph := with_last_part_written_out(plan.graph, steady)) is None:
            return None, None
        before, after = (Model(plan.executor, each.sizes).estimate(each).working for each in (plan.graph, graph))
        if after - before > _room(plan, self._options, _LAST_PART_SHARE):
            return None, Refusal("parts", _ALL_AT_ONCE, hint='disable=["parts"] lets hooks overlap backward')
        plan, is_guess = replace(plan, graph=graph), self._stays_lean
        return Runner(plan, self._original, self.expected, self._options, has_data=True, is_guess=is_guess), None

    def _forward_in_arena(self, args: list[Any], sizes: Sizes) -> list[Any]:
        """Run forward in a new arena. If there is a backward, the arena is appended to what is saved for it."""
        assert isinstance(self.plan, PlacedPlan)
        arena, count = Arena(self.plan.at(sizes).layout), len(self._promised)
        with arena.serving():
            results = list(self._forward(args, sizes))
            results[:count] = map(arena.moved_out, results[:count])
        return [*results, arena] if cut_of(self._original) else results

    def _build_backward(self, present: frozenset[int], added: tuple[int, ...], kept: bool, pauses: bool) -> Runnable:
        graph = self.halves.backward
        if present != self.expected:
            graph = self._unrewritten_backward(present, graph.sizes)
        elif added:
            graph = _verified(adding_into(graph, added), self._original)
        elif pauses:
            graph = _verified(delivering(graph, self._original), self._original)
        return self._runnable(graph, self._options, () if kept else self.halves.owned)

    def _lean_backward(self, present: frozenset[int], sizes: Sizes) -> Runnable | None:
        key = present, *sizes.values()
        if self.halves.reserve and not self._original.hosting and key not in self._lean:
            with undisturbed():
                graph = self._unrewritten_backward(present, sizes)
                self._lean[key] = lean_backward(graph, self._original, self._options)
        return self._lean.get(key)

    def _unrewritten_backward(self, present: frozenset[int], sizes: Sizes) -> Graph:
        assert self.halves.reserve
        graph = self.halves.reserve.backward(self.halves.saved, specialised(self._original.but(sizes=sizes), present))
        return _verified(with_gradients_moved(graph, self._options.executor), self._original)


def _verified(graph: Graph, original: Graph) -> Graph:
    """The search verified the plan as one graph. What runs is derived from that, so it is verified again."""
    try:
        validate_alone(graph)
    except InvalidGraphError:
        try:
            validate_alone(original)
        except InvalidGraphError:  # The verifier misjudges one of the user's ops, which must still run.
            return graph
        raise
    return graph


def _room(plan: Plan, options: Options, share: float = _RESERVE_SHARE) -> int:
    room = max(_RESERVE_BYTES, int(share * plan.estimate.working))
    return min(room, options.budget - plan.estimate.peak) if isinstance(options.budget, int) else room


def _with_strides_of(value: Value, tensor: Tensor, sizes: Sizes) -> Tensor:
    stride = concrete(value.stride, sizes)
    if tensor.stride() == stride or not value.is_dense(sizes) or 0 in tensor.shape:
        return tensor
    if all(
        size == 1 or actual == wanted
        for size, actual, wanted in zip(tensor.shape, tensor.stride(), stride, strict=True)
    ):
        return tensor
    return torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
