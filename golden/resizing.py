"""A case's workload with other leading sizes: its batch, and every length that its weights do not fix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from golden.case import Case, Workload
from golden.stepping import Stepper
from lowtide.compat.dispatch import tree_flatten, tree_unflatten
from lowtide.compat.size_functions import mark_symbolic

Resize = Callable[[int], int]


class Resizer:
    """A batch dimension is one that grows with `scale`. A length is any other that eager code lets change."""

    def __init__(self, case: Case) -> None:
        self.work, doubled = case.build(), case.build(scale=2)
        self._leaves, self._nesting = tree_flatten((self.work.args, self.work.kwargs))
        pairs = zip(self._leaves, tree_flatten((doubled.args, doubled.kwargs))[0], strict=True)
        self._batches = [{dim for dim in range(a.dim()) if a.shape[dim] != b.shape[dim]} for a, b in pairs]
        batched = [(leaf, dims) for leaf, dims in zip(self._leaves, self._batches, strict=True) if dims]
        others = {size for leaf, dims in batched for dim, size in enumerate(leaf.shape) if dim not in dims}
        self.lengths = {size for size in others if self._can_change(doubled, size)}

    def resized(self, work: Workload, batch: Resize, length: Resize) -> Workload:
        """`work`'s model and step, on new inputs."""
        return self._resized(work, batch, lambda size: length(size) if size in self.lengths else size)

    def _resized(self, work: Workload, batch: Resize, other: Resize) -> Workload:
        leaves = [
            _with_shape(leaf, [(batch if dim in dims else other)(n) if dims else n for dim, n in enumerate(leaf.shape)])
            for leaf, dims in zip(self._leaves, self._batches, strict=True)
        ]
        args, kwargs = tree_unflatten(leaves, self._nesting)
        return replace(work, args=args, kwargs=kwargs)

    def _can_change(self, spare: Workload, length: int) -> bool:
        try:
            Stepper(self._resized(spare, lambda size: 2, lambda size: size - (size == length)))()
        except RuntimeError:
            return False
        return True


def _with_shape(tensor: Tensor, shape: list[int]) -> Tensor:
    """`tensor`, truncated or repeated to `shape`. Changed sizes are marked symbolic, which saves a compilation."""
    result = tensor.detach().clone()
    changed = [dim for dim, size in enumerate(shape) if size != tensor.shape[dim]]
    for dim in changed:
        result = result.index_select(dim, torch.arange(shape[dim]) % tensor.shape[dim])
    mark_symbolic(result, [dim for dim in changed if shape[dim] > 1])
    return result.requires_grad_(tensor.requires_grad)
