"""Puts a graph's results on each other's paths, as they are in eager.

Autograd sees one node for the whole graph, so a returned activation would get no gradient from the loss beside it. Each
result therefore gets a node of its own, a tap, with an edge to each result that it is computed from. Those edges carry
nothing unless somebody watches such a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.autograd import base_of, is_view, keeping_versions, version_of, view_again
from lowtide.compat.watching import Watch, reporting_hooks
from lowtide.runtime.repeat import Repeat


def tapped(repeat: Repeat, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """The `outputs` that the caller gets. Views are taken again, and other results get their taps in place."""
    convention, parents = repeat.recipe.convention, repeat.recipe.parents
    results, returns = convention.results(args, outputs), convention.returns
    for index in parents:
        tensor, before = results[index], [results[parent] for parent in parents[index]]
        if tensor.grad_fn is None:
            continue
        if index in returns.with_tangent or not is_view(tensor):  # a small view of a lazy output is a copy
            with keeping_versions([] if is_view(tensor) else [tensor]):
                _Tap.apply(tensor, repeat, index, *before)
        elif before:
            results[index] = _view_of(before[0], tensor)
        repeat.watches[index] = Watch(results[index]), version_of(tensor)
    return [results[repeat.recipe.twins.get(index, index)] for index in returns.users]


def _view_of(parent: Tensor, view: Tensor) -> Tensor:
    base = base_of(view)
    if parent is base or not (parent.dtype is base.dtype is view.dtype) or 0 in parent.stride():
        return view_again(view, base)
    if parent.numel() == base.numel() and parent.is_contiguous() and base.is_contiguous():
        return view_again(view, parent.view(base.shape))  # `as_strided` would compute a lazy output
    return parent.as_strided(view.shape, view.stride(), view.storage_offset())


@reporting_hooks
class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, repeat: Repeat, index: int, *parents: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(result)
        ctx.repeat, ctx.index = repeat, index
        return result

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Any, ...]:
        if tangent is None:
            return (None,) * len(ctx.needs_input_grad)
        for_parents = ctx.repeat.for_parents(ctx.index, tangent)
        # A view's own history leads to its base as well, which must not get the gradient twice.
        is_alias = ctx.index in ctx.repeat.recipe.convention.returns.aliases
        return None if is_alias and any(map(torch.is_tensor, for_parents)) else tangent, None, None, *for_parents
