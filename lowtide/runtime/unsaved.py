"""A call that autograd keeps only the operands of. Each derivative of it, of any order, runs it again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lowtide.compat.autograd import is_wanted
from lowtide.compat.batching import is_batched

Results = Sequence[Tensor | None]
# Its second argument says whether its results are going to be differentiated.
Function = Callable[[Sequence[Tensor], bool], Results]


def unsaved(function: Function, operands: Sequence[Tensor]) -> Results:
    """`function` must give the same results each time, and every tensor that it differentiates by is an operand."""
    return _Unsaved.apply(function, *operands)


class _Unsaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *operands: Tensor) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.function = function
        with torch.enable_grad():
            results = function([each.detach().requires_grad_(each.requires_grad) for each in operands], False)
        return tuple(None if each is None else each.detach() for each in results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, is_differentiated = ctx.saved_tensors, torch.is_grad_enabled()
        given = {at: tangent for at, tangent in enumerate(tangents) if tangent is not None}
        wanted = [at for at, (node, _) in enumerate(ctx.next_functions) if is_wanted(node)]
        if not given or not wanted:
            return (None,) * len(ctx.needs_input_grad)
        backward, tensors = partial(_pull_back, ctx.function, list(given), wanted), [*operands, *given.values()]
        if is_differentiated and not any(map(is_batched, given.values())):
            gradients = unsaved(backward, tensors)
        else:
            gradients = backward(tensors, is_differentiated)
        return None, *map(dict(zip(wanted, gradients, strict=True)).get, range(len(operands)))


def _pull_back(
    function: Function, given: Sequence[int], wanted: Sequence[int], tensors: Sequence[Tensor], is_differentiated: bool
) -> Results:
    """`tensors` are the operands, and then the tangents of the results at `given`."""
    operands, tangents = tensors[: -len(given)], tensors[-len(given) :]
    with torch.enable_grad():
        # Views, so that a path from one operand to another is not followed here as well.
        operands = [each.view_as(each) if each.requires_grad else each for each in operands]
        edges = [_edge_of(result) for result in function(operands, True)]  # the results themselves may be wide
    roots = [(edge, tangent) for at, tangent in zip(given, tangents, strict=True) if (edge := edges[at])]
    if not roots:
        return [None] * len(wanted)
    return torch.autograd.grad(
        [edge for edge, _ in roots],
        [operands[at] for at in wanted],
        [tangent for _, tangent in roots],
        create_graph=is_differentiated,
        allow_unused=True,
    )


def _edge_of(result: Tensor | None) -> GradientEdge | None:
    return get_gradient_edge(result) if result is not None and result.requires_grad else None
