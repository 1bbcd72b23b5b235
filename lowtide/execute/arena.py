"""One buffer for a run's intermediates. A tensor gets its slot only if no live tensor overlaps that slot.

A layout can misjudge a lifetime, as when a hook keeps a saved tensor. That then costs memory, but changes no result.
"""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lowtide.execute.codegen import Runnable
from lowtide.graph.ir import Op, Value
from lowtide.graph.sizes import Sizes

# Requests that had a slot: "served", and "refused" when it was too small or still in use.
counts: Counter[str] = Counter()


class Slot(NamedTuple):
    offset: int
    nbytes: int
    inner: Layout | None = None  # of a loop's body


@dataclass(frozen=True)
class Layout:
    slots: Mapping[Hashable, Slot]
    size: int
    largest_live_sum: int
    device: torch.device

    @property
    def buffers(self) -> int:
        return sum(slot.inner.buffers if slot.inner else 1 for slot in self.slots.values())


class _Lease(NamedTuple):
    start: int
    end: int
    storage: weakref.ref[UntypedStorage]


class Arena:
    """The memory for one forward and its backward. Between the two, only the saved tensors keep it alive."""

    def __init__(self, layout: Layout, memory: UntypedStorage | None = None) -> None:
        self._layout = layout
        self._memory: Callable[[], UntypedStorage | None] = (lambda: None) if memory is None else weakref.ref(memory)
        self._leases: list[_Lease] = []  # disjoint, in order

    @contextmanager
    def serving(self) -> Iterator[None]:
        if (memory := self._memory()) is None:
            memory = torch.empty(self._layout.size, dtype=torch.uint8, device=self._layout.device).untyped_storage()
            self._memory, self._leases = weakref.ref(memory), []
        with _now(arena=self, requests=None):
            yield

    def moved_out(self, result: Any) -> Any:
        """`result`, or a copy if it lies in the arena. Otherwise a tensor that the user keeps would keep the arena."""
        memory = self._memory()
        if memory is None or type(result) is not Tensor or result.layout is not torch.strided:
            return result
        offset = result.untyped_storage().data_ptr() - memory.data_ptr()
        return result.clone() if result.device == memory.device and 0 <= offset < memory.nbytes() else result

    def lease(self, site: Hashable, nbytes: int) -> UntypedStorage | None:
        """The memory of `site`'s slot, or None if the slot is missing, too small or in use.

        Each tensor gets a storage of its own, so that offsets, aliasing and versions are as they are without an arena.
        """
        slot, memory = self._layout.slots.get(site), self._memory()
        if slot is None or memory is None or not nbytes:
            return None
        start, end, leases = slot.offset, slot.offset + nbytes, self._leases
        first = bisect_right(leases, start, key=lambda lease: lease.end)
        last = bisect_left(leases, end, key=lambda lease: lease.start)
        if nbytes > slot.nbytes or any(lease.storage() is not None for lease in leases[first:last]):
            counts["refused"] += 1
            return None
        counts["served"] += 1
        storage = memory[start:end]
        leases[first:last] = [_Lease(start, end, weakref.ref(storage))]
        return storage

    def tensor(
        self, site: Hashable, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor | None:
        home = self._layout.device
        if 0 in shape or device.type != home.type or device.index not in (None, home.index):
            return None
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        storage = self.lease(site, span * dtype.itemsize)
        return None if storage is None else torch.empty(0, dtype=dtype, device=home).set_(storage, 0, shape, stride)

    def inner(self, site: Hashable) -> tuple[Arena | None, UntypedStorage | None]:
        """The arena of a loop's body, and its memory, which the caller must hold."""
        slot = self._layout.slots.get(site)
        if slot is None or slot.inner is None or (memory := self.lease(site, slot.nbytes)) is None:
            return None, None
        return Arena(slot.inner, memory), memory


class _Thread(threading.local):
    arena: Arena | None = None
    requests: Iterator[Hashable] | None = None  # the sites of the segment that is running


_thread = _Thread()


@contextmanager
def _now(arena: Arena | None, requests: Iterator[Hashable] | None) -> Iterator[None]:
    outer = _thread.arena, _thread.requests
    _thread.arena, _thread.requests = arena, requests
    try:
        yield
    finally:
        _thread.arena, _thread.requests = outer


def slot_for(value: Value, shape: Sequence[int], stride: Sequence[int]) -> Tensor | None:
    assert value.dtype
    return _thread.arena.tensor(value, shape, stride, value.dtype, value.device) if _thread.arena else None


def next_slot(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """The next buffer for the running segment. Generated code asks for its buffers in a fixed order."""
    if _thread.arena is None or _thread.requests is None:
        return None
    return _thread.arena.tensor(next(_thread.requests), shape, stride, dtype, device)


def call_in_arena(op: Op, write: Callable[..., Tensor]) -> Op:
    """`write` is the op's form that takes the tensor to fill."""

    def call(shape: Sequence[int], stride: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
        out = slot_for(op.result, shape, stride)
        return op.target(*args, **kwargs) if out is None else write(out, *args, **kwargs)

    return op.but(target=call, args=(op.result.shape, op.result.stride, *op.args))


def segment_in_arena(site: Value, kernels: Runnable) -> Runnable:
    def run(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        with _now(_thread.arena, ((site, number) for number in count())):
            return kernels(inputs, sizes)

    return run


def body_in_arena(loop: Op, body: Runnable) -> Runnable:
    def run(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        arena, _memory = _thread.arena.inner((loop.result, "body")) if _thread.arena else (None, None)
        with _now(arena, None):
            return body(inputs, sizes)

    return run
