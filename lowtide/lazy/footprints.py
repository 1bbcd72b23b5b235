"""Which rows of its memory a view covers. A row is a vector along the last dimension of the tensor that it views."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from lowtide.lazy.calls import Ref


@dataclass(frozen=True)
class Footprint:
    """The dimensions `across` of `view` go from row to row. The others stay within a row of `width` elements."""

    view: Tensor
    width: int
    across: tuple[int, ...]
    is_few: bool  # at most half of the rows

    @property
    def within(self) -> list[int]:
        return [dim for dim in range(self.view.ndim) if dim not in self.across]

    @property
    def first_column(self) -> int:
        return int(self.view.storage_offset()) % self.width

    @property
    def rows(self) -> Mapping[int, int]:
        """For each row's place in the memory, its position among the rows of the view."""
        steps = tuple((self.view.shape[dim], self.view.stride(dim) // self.width) for dim in self.across)
        return _positions(int(self.view.storage_offset()) // self.width, steps)


def footprint_of(ref: Ref) -> Footprint | None:
    """None if some dimension of `ref` runs from one row into the next, or if the rows do not lie whole in memory."""
    view, base = ref.like, ref.base.like
    if base.ndim < 2 or base.stride(-1) != 1 or view.dtype != base.dtype or not view.numel():
        return None
    width = base.shape[-1]
    if any(size > 1 and stride % width for size, stride in zip(base.shape[:-1], base.stride(), strict=False)):
        return None
    across = tuple(dim for dim in range(view.ndim) if view.shape[dim] > 1 and view.stride(dim) % width == 0)
    found = Footprint(view, width, across, 2 * math.prod(view.shape[dim] for dim in across) <= row_count(base))
    last_column = found.first_column + sum((view.shape[dim] - 1) * view.stride(dim) for dim in found.within)
    return found if last_column < width else None


def row_count(like: Tensor) -> int:
    return math.prod(like.shape[:-1])


def places_of_rows(like: Tensor, width: int) -> Tensor:
    """The place in memory of each vector along the last dimension of `like`, in rows of `width` elements."""
    *steps, first = (int(step) // width for step in (*like.stride()[:-1], like.storage_offset()))
    last = first + sum((size - 1) * step for size, step in zip(like.shape, steps, strict=False))
    return torch.arange(last + 1, device="cpu").as_strided(like.shape[:-1], steps, first)


@lru_cache(maxsize=1024)
def _positions(first: int, steps: tuple[tuple[int, int], ...]) -> dict[int, int]:
    offsets = product(*([index * step for index in range(size)] for size, step in steps))
    return {first + sum(each): position for position, each in enumerate(offsets)}
