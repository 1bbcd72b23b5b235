"""Cuts a loop's tensors into the shards that its body takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dataless import has_data
from lowtide.graph.intrinsics import GATHERED_SHARE
from lowtide.target.kernels import THIN_ROWS

# Copying the other rows together costs more than running this share of them.
_FEWEST_SKIPPED = 1 / 16
_FEWEST_ROWS = 32


def shards_of(
    tensors: Sequence[Any],
    dims: Sequence[int | None],
    extent: int,
    rows: int,
    first: int,
    skipped: int | None,
    filled: Sequence[int],
) -> Iterator[tuple[list[Any], int]]:
    """The body's arguments for each shard, and its rows. `filled` are the positions of the loop's results."""
    marks = None if skipped is None else tensors[skipped]
    if marks is not None and has_data(marks) and _FEWEST_SKIPPED * extent < (count := int(marks.sum())) <= extent:
        yield from _gathered(tensors, dims, marks, extent - count, rows, filled)
        return
    counts = [end - start for start, end in pairwise(_bounds(extent, rows))]
    if not counts:
        return
    # One call makes all of a tensor's shards, in a fraction of the time that a call for each would take.
    columns = [
        [x] * len(counts) if dim is None else x.narrow(dim, first, extent).split_with_sizes(counts, dim)
        for x, dim in zip(tensors, dims, strict=True)
    ]
    yield from zip(map(list, zip(*columns, strict=True)), counts, strict=True)


def _bounds(extent: int, rows: int) -> list[int]:
    """A thin last shard takes rows from the one before it, if that can spare them."""
    starts = list(range(0, extent, rows))
    if len(starts) > 1 and extent - starts[-1] < THIN_ROWS <= rows - THIN_ROWS:
        starts[-1] -= THIN_ROWS
    return [*starts, extent]


def _gathered(
    tensors: Sequence[Any], dims: Sequence[int | None], skipped: Tensor, count: int, rows: int, filled: Sequence[int]
) -> Iterator[tuple[list[Any], int]]:
    kept = torch.nonzero_static(~skipped, size=count).squeeze(1)  # given the count, it need not wait for a device
    cut = {at: dim for at, dim in enumerate(dims) if dim is not None}
    results = {at: dim for at, dim in cut.items() if at in filled}
    # The rows of a shard were chosen to balance its memory against a cost for each shard. That balance goes with the
    # root of the rows in all. Shards are even, since generated code for a single row is a compilation of its own.
    balanced = max(_FEWEST_ROWS, math.ceil(rows * math.sqrt(len(kept) / len(skipped))))
    rows = max(1, min(balanced, int(GATHERED_SHARE * rows)))
    for numbers in kept.tensor_split(-(-len(kept) // rows)) if len(kept) else ():
        copies = {at: torch.empty_like(tensors[at].narrow(dim, 0, len(numbers))) for at, dim in cut.items()}
        for at in cut.keys() - results.keys():
            torch.index_select(tensors[at], cut[at], numbers, out=copies[at])
        yield [copies.get(at, tensor) for at, tensor in enumerate(tensors)], len(numbers)
        for at, dim in results.items():
            tensors[at].index_copy_(dim, numbers, copies[at])
        copies.clear()
    for at, dim in results.items():  # only now, because a result may lie over an operand
        tensors[at].masked_fill_(skipped.view(-1, *[1] * (tensors[at].dim() - dim - 1)), 0)
