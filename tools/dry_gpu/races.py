"""Finds races: two accesses to the same memory, one of them a write, that no event or synchronisation puts in order.

    with Races() as races:
        step()
    assert not races.found

It needs no timing, so it works on the stand-in as on a card. Each stream has a vector clock, which torch's own tracing
of events keeps. Unlike `torch.cuda._sanitizer`, it lets Dynamo compile, sees generated kernels and the host's use of
pinned memory, and remembers a block after it is freed, since the allocator hands it out again at once.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from itertools import count
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.cuda import _gpu_trace
from torch.cuda._sanitizer import StreamSynchronizations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Among the streams' handles, the host. What it has done is over before anything that it launches later.
HOST = -1
_WITHOUT_ACCESS = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "is_", "record_stream")
_COPIES = ("copy_", "_to_copy")
_ticks = count(1)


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


class Launch(NamedTuple):
    """A kernel, a copy or a call on the host. `seen` has the last tick of each stream that is sure to precede it."""

    name: str
    stream: int
    tick: int
    seen: Mapping[int, int]

    def __str__(self) -> str:
        return f"{self.name} on {'the host' if self.stream == HOST else f'stream {self.stream:#x}'}"


class Races(TorchDispatchMode):
    """`found` describes each race. `streams` are those that launched anything."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()
        self._history: dict[int, dict[Access, Launch]] = defaultdict(dict)  # by stream
        self._patches = ExitStack()

    @property
    def streams(self) -> set[int]:
        return set(self._history)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Races:
        _clocks()
        torch.cuda.synchronize()
        self._patches.enter_context(mock.patch.object(CachingAutotuner, "run", self._watching(CachingAutotuner.run)))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or func.is_view or torch._guards.active_fake_mode():
            return func(*args, **kwargs)
        name, operands = func.overloadpacket.__name__, _with_memory((args, kwargs))
        on_device = any(each.is_cuda for each in operands) or torch.device(kwargs.get("device") or "cpu").type == "cuda"
        # The launch is noted first, because a blocking call waits for its own work before it returns.
        launch = _launch(name, torch.cuda.current_stream().cuda_stream if on_device else HOST)
        results = func(*args, **kwargs)
        if not func._schema.is_mutable and name != "_unsafe_view":
            self._forget(each for each in _with_memory(results) if each.is_cpu)
        if name.startswith(_WITHOUT_ACCESS):
            return results
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        changed = [named.get(each.name) for each in func._schema.arguments if each.is_write]
        written = _with_memory((changed, results))
        if name.endswith("_like") or name.startswith("new_"):  # they read only their operand's type
            operands = []
        if on_device and name not in _COPIES:  # a kernel gets the host's numbers as arguments
            operands, written = ([each for each in group if each.is_cuda] for group in (operands, written))
        self._note(launch, operands, written)
        return results

    def _watching(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched(kernel: CachingAutotuner, *args: Any, stream: int, **kwargs: Any) -> Any:
            named = dict(zip(kernel.fn.arg_names, args, strict=False))
            written = [x for name, x in named.items() if "out_ptr" in name or name in kernel.mutated_arg_names]
            self._note(_launch("a generated kernel", stream), _with_memory(args), _with_memory(written))
            return run(kernel, *args, stream=stream, **kwargs)

        return watched

    def _note(self, launch: Launch, read: list[Tensor], written: list[Tensor]) -> None:
        accesses = [*(Access(Span.of(x), False) for x in read), *(Access(Span.of(x), True) for x in written)]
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

    def _forget(self, fresh: Iterable[Tensor]) -> None:
        """torch reuses pinned memory only once it has polled the events of its copies, which tracing does not show."""
        for span in (Span.of(tensor) for tensor in fresh if tensor.is_pinned()):
            for history in self._history.values():
                for access in [access for access in history if access.span.overlaps(span)]:
                    del history[access]


def _launch(name: str, stream: int) -> Launch:
    clocks, tick = _clocks(), next(_ticks)
    if stream == HOST:
        return Launch(name, stream, tick, dict(clocks.host_sync_state))
    clocks.update_seq_num(stream, tick)
    return Launch(name, stream, tick, dict(clocks.current_sync_states[stream]))


def _with_memory(nest: Any) -> list[Tensor]:
    plain = (leaf for leaf in tree_leaves(nest) if type(leaf) in (Tensor, torch.nn.Parameter))
    return [each for each in plain if each.layout is torch.strided and each.numel() and not each.is_meta]


@cache
def _clocks() -> StreamSynchronizations:
    """They run from the first call until the process ends, since torch cannot switch its tracing off."""
    clocks = StreamSynchronizations()
    logging.getLogger("torch.cuda._sanitizer").setLevel(logging.ERROR)  # it logs each stream that it meets late
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_event_deletion(clocks.delete_event)
    _gpu_trace.register_callback_for_event_record(clocks.record_state)
    _gpu_trace.register_callback_for_event_wait(lambda event, stream: clocks.stream_wait_for_event(stream, event))
    _gpu_trace.register_callback_for_event_synchronization(clocks.all_streams_wait_for_event)
    _gpu_trace.register_callback_for_stream_synchronization(clocks.all_streams_wait_for_stream)
    _gpu_trace.register_callback_for_device_synchronization(clocks.sync_all_streams)
    return clocks
