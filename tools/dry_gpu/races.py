"""Finds races: two accesses to the same memory, one of them a write, that no event or synchronisation puts in order.

    with Races() as races:
        step()
    assert not races.found

It needs no timing, so it works on the stand-in as on a card. Unlike `torch.cuda._sanitizer`, it lets Dynamo compile,
sees generated kernels and the host's use of pinned memory, and remembers a block after it is freed, since the allocator
hands it out again at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from tools.dry_gpu.launches import HOST, Call, Launch, Watcher


class Span(NamedTuple):
    """The addresses from a tensor's first element to its last. Host and device share one address space."""

    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor) -> Span:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)

    def overlaps(self, other: Span) -> bool:
        return self.start < other.stop and other.start < self.stop


class Access(NamedTuple):
    span: Span
    writes: bool


class Races(Watcher):
    """`found` describes each race. `streams` are those that launched anything."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()
        self._history: dict[int, dict[Access, Launch]] = defaultdict(dict)  # by stream

    @property
    def streams(self) -> set[int]:
        return set(self._history)

    def launched(self, launch: Launch, call: Call) -> None:
        accesses = [*(Access(Span.of(x), False) for x in call.read), *(Access(Span.of(x), True) for x in call.written)]
        for old, earlier in self._unordered_with(launch):
            if any((old.writes or new.writes) and old.span.overlaps(new.span) for new in accesses):
                self.found.add(f"{launch} races with {earlier}")
        if launch.stream != HOST:
            history = self._history[launch.stream]
            for access in accesses:
                history.pop(access, None)  # so that the history stays in the order of its ticks
                history[access] = launch

    def _unordered_with(self, launch: Launch) -> Iterator[tuple[Access, Launch]]:
        for stream, history in self._history.items():
            for access, earlier in reversed(history.items()):
                if stream == launch.stream or earlier.tick <= launch.seen.get(stream, 0):
                    break
                yield access, earlier

    def allocated(self, tensors: list[Tensor]) -> None:
        """torch reuses pinned memory only once it has polled the events of its copies, which tracing does not show."""
        for span in (Span.of(tensor) for tensor in tensors if tensor.is_cpu and tensor.is_pinned()):
            for history in self._history.values():
                for access in [access for access in history if access.span.overlaps(span)]:
                    del history[access]
