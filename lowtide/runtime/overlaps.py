"""Finds inputs that share memory with one that a graph writes.

A plan orders its writes as if the inputs were as distinct as when it was traced. But `a.data = b.data` can tie two
weights later, and a NumPy array reaches a graph as a tensor whose storage is another object.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from lowtide.compat.borrowing import address_of
from lowtide.compat.dataless import has_data
from lowtide.compat.unwrapping import plain_tensors_in
from lowtide.hosting.tensor import to_read
from lowtide.runtime.storages import storage_of, storages_of

Pair = tuple[int, int]


def overlapping(args: Sequence[Any], written: Collection[int]) -> set[Pair]:
    """The positions of the inputs whose ranges of addresses meet, if either is written."""
    spans = sorted((*_span(tensor), at) for at, tensor in _tensors(args))
    pairs, open_spans = set[Pair](), list[tuple[int, int]]()
    for start, end, at in spans:
        open_spans = [(stop, other) for stop, other in open_spans if stop > start]
        pairs.update((min(at, x), max(at, x)) for _, x in open_spans if x != at and (at in written or x in written))
        open_spans.append((end, at))
    return pairs


def known_overlaps(args: Sequence[Any], written: Collection[int]) -> set[Pair]:
    """Those that a trace on these inputs sees, since they are within one storage."""
    storages = {at: set(storages_of(arg)) for at, arg in enumerate(args) if isinstance(arg, Tensor)}
    return {(first, second) for first, second in overlapping(args, written) if storages[first] & storages[second]}


def _tensors(args: Sequence[Any]) -> Iterator[tuple[int, Tensor]]:
    for at, arg in enumerate(args):
        for tensor in plain_tensors_in(arg) if isinstance(arg, Tensor) else ():
            if storage_of(tensor).nbytes() and tensor.numel() and has_data(tensor):
                yield at, to_read(tensor)


def _span(tensor: Tensor) -> tuple[int, int]:
    start = address_of(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
