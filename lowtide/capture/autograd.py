"""The node that a compiled graph is in the user's autograd graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowtide.capture.program import Program
from lowtide.compat.autograd import existing_gradient, graph_is_kept, is_view, release_saved_tensors, without_autocast


class Lowtide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *args: Any) -> tuple[Any, ...]:
        returns = program.returns
        assert returns
        runner, sizes = program.prepare(args)
        results = runner.forward(list(args), sizes)
        outputs, saved = results[: returns.count], results[returns.count :]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
        ctx.numbers = {index: value for index, value in enumerate(saved) if not isinstance(value, Tensor)}
        ctx.program, ctx.runner, ctx.sizes = program, runner, sizes
        ctx.tensor_positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        for index, output in enumerate(outputs):
            # Autograd forbids changing a view that a custom function returns, and eager allows it.
            if isinstance(output, Tensor) and index not in returns.aliases and is_view(output):
                outputs[index] = output.detach()
        outputs = [returns.wrap(index, output) for index, output in enumerate(outputs)]
        ctx.mark_non_differentiable(*(outputs[i] for i in returns.non_differentiable if isinstance(outputs[i], Tensor)))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot differentiate through a module that lowtide compiled on its own. Wrap the "
                "whole function instead, with the forward and every backward() or autograd.grad() in it: "
                "lowtide.apply_passes(function)"
            )
        tangents = [gradients[index] for index in ctx.program.returns.with_tangent]
        present = frozenset(position for position, tangent in enumerate(tangents) if tangent is not None)
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        ctx.program.saw_tangents(present)
        saved = [ctx.numbers.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]
        release_saved_tensors(ctx)
        with without_autocast():
            return None, *ctx.runner.backward(saved, tangents, _totals(ctx), ctx.sizes, kept=graph_is_kept())


def _totals(ctx: Any) -> dict[int, Tensor]:
    """The existing `.grad`s that backward can add into, by the position of their inputs."""
    nodes = dict(zip(ctx.tensor_positions, ctx.next_functions, strict=True)) if ctx.runner.addable else {}
    totals = {position: existing_gradient(nodes[position][0]) for position in ctx.runner.addable}
    return {position: total for position, total in totals.items() if type(total) is Tensor and not total.is_sparse}
