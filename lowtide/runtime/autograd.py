"""The autograd function that stands for a compiled graph in the user's autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.autograd import can_be_called_early, graph_is_kept, is_view, without_autocast
from lowtide.compat.batching import is_batched, one_at_a_time
from lowtide.runtime.program import Program
from lowtide.runtime.saved import Saved


class Lowtide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *args: Any) -> tuple[Any, ...]:
        returns = program.returns
        assert returns
        step, run = program.prepare(args)
        runner, sizes = run.runner, run.sizes
        results = runner.forward(list(args), sizes)
        if step.ledger:
            step.ledger.held.note(results)
        outputs, saved = results[: returns.count], results[returns.count :]
        ctx.set_materialize_grads(False)
        ctx.program, ctx.runner, ctx.sizes, ctx.step = program, runner, sizes, weakref.ref(step)
        ctx.tensor_positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        for index, output in enumerate(outputs):
            # Autograd forbids in-place changes to a view that a custom function returns. Eager allows them, so detach.
            if isinstance(output, Tensor) and index not in returns.aliases and is_view(output):
                outputs[index] = output.detach()
        ctx.saved = Saved(ctx, runner.halves, saved, args, outputs)
        run.saved = weakref.ref(ctx.saved)
        outputs = [returns.wrap(index, output) for index, output in enumerate(outputs)]
        ctx.mark_non_differentiable(*(outputs[i] for i in returns.non_differentiable if isinstance(outputs[i], Tensor)))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        tangents = [gradients[index] for index in ctx.program.returns.with_tangent]
        present = frozenset(position for position, tangent in enumerate(tangents) if tangent is not None)
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot differentiate through a module that lowtide compiled on its own. Wrap the "
                "whole function instead, with the forward and every backward() or autograd.grad() in it: "
                "lowtide.apply_passes(function)"
            )
        ctx.program.saw_tangents(present)
        if step := ctx.step():
            step.has_backward = True
        saved, is_intact = ctx.saved.take(ctx), ctx.saved.is_intact

        def for_one_item(tangents: Sequence[Any]) -> Sequence[Any]:
            return ctx.runner.backward(list(saved), tangents, {}, ctx.sizes, kept=True, is_intact=is_intact)

        with without_autocast():
            if any(map(is_batched, tangents)):  # loops, writes in place and generated kernels have no batched form
                return None, *one_at_a_time(for_one_item, tangents)
            nodes, kept = _accumulators(ctx), graph_is_kept()
            return None, *ctx.runner.backward(saved, tangents, nodes, ctx.sizes, kept=kept, is_intact=is_intact)


def _accumulators(ctx: Any) -> dict[int, Any]:
    """The nodes through which backward can add into an existing `.grad`, by the position of their inputs."""
    edges = dict(zip(ctx.tensor_positions, ctx.next_functions, strict=True)) if ctx.runner.addable else {}
    return {position: edges[position][0] for position in ctx.runner.addable if can_be_called_early(edges[position][0])}
