"""Watches what a step launches, and which launches its events and synchronisations put in order.

Each stream has a vector clock, which torch's own tracing of events keeps. The watcher lets Dynamo compile, and sees
ATen calls, generated kernels and hand-written Triton kernels.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._utils import CallbackRegistry
from torch.cuda import _gpu_trace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowtide.hosting.tensor import Hosted

if TYPE_CHECKING:
    from torch.cuda._sanitizer import StreamSynchronizations
    from typing_extensions import Self

# Among the streams' handles, the host. What it has done is over before anything that it launches later.
HOST = -1
COPIES = ("copy_", "_to_copy")
GENERATED, HAND_WRITTEN = "a generated kernel", "a Triton kernel"
_WITHOUT_ACCESS = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "is_", "record_stream")
_ticks = count(1)


class Launch(NamedTuple):
    """A kernel, a copy or a call on the host.

    `seen` has the last tick of each stream that is sure to precede it. `awaited` has those that the host waited for.
    """

    name: str
    stream: int
    tick: int
    seen: Mapping[int, int]
    awaited: Mapping[int, int]

    def __str__(self) -> str:
        return f"{self.name} on {'the host' if self.stream == HOST else f'stream {self.stream:#x}'}"


class Call(NamedTuple):
    """What a launch was given and gave. Only an ATen call has an `op` and `results`."""

    arguments: Mapping[str, Any]
    read: list[Tensor]
    written: list[Tensor]
    op: Any = None
    results: Any = None


class Watcher(TorchDispatchMode):
    """While it is entered, `launched` hears of each launch. It must keep no tensor, or memory would differ."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._patches = ExitStack()

    def launched(self, launch: Launch, call: Call) -> None:
        raise NotImplementedError

    def allocated(self, tensors: list[Tensor]) -> None:
        """Hears of an ATen call's new tensors, before its launch."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        from triton import JITFunction  # a CPU's torch has no Triton, and still collects the tests

        _clocks()
        torch.cuda.synchronize()
        self._patches.enter_context(mock.patch.object(CachingAutotuner, "run", self._generated(CachingAutotuner.run)))
        self._patches.enter_context(mock.patch.object(JITFunction, "run", self._hand_written(JITFunction.run)))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Hosted) for kind in types):
            return NotImplemented  # it goes first, and its transfers and kernels come back here
        if not isinstance(func, torch._ops.OpOverload) or func.is_view or torch._guards.active_fake_mode():
            return func(*args, **kwargs)
        name, schema = func.overloadpacket.__name__, func._schema
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(each.is_cuda for each in operands) or torch.device(kwargs.get("device") or "cpu").type == "cuda"
        # The launch is noted first, because a blocking call waits for its own work before it returns.
        launch = _launch(name, torch.cuda.current_stream().cuda_stream if on_device else HOST)
        results = func(*args, **kwargs)
        if not schema.is_mutable and name != "_unsafe_view":
            self.allocated(_with_memory(results))
        if name.startswith(_WITHOUT_ACCESS):
            return results
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = _with_memory(([named.get(each.name) for each in schema.arguments if each.is_write], results))
        read = _with_memory([named.get(each.name) for each in schema.arguments if not each.is_out])
        if name.endswith("_like") or name.startswith("new_"):  # they read only their operand's type
            read = []
        if on_device and name not in COPIES:  # a kernel gets the host's numbers as arguments
            read, written = ([each for each in group if each.is_cuda] for group in (read, written))
        self.launched(launch, Call(named, read, written, func, results))
        return results

    def _generated(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched(kernel: CachingAutotuner, *args: Any, stream: int, **kwargs: Any) -> Any:
            named = dict(zip(kernel.fn.arg_names, args, strict=False))
            read = [x for name, x in named.items() if not name.startswith("out_ptr")]
            written = [x for name, x in named.items() if "out_ptr" in name or name in kernel.mutated_arg_names]
            self.launched(_launch(GENERATED, stream), Call(named, _with_memory(read), _with_memory(written)))
            return run(kernel, *args, stream=stream, **kwargs)

        return watched

    def _hand_written(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Nothing says what such a kernel writes, so all its tensors count as read."""

        def watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("warmup"):
                launch = _launch(HAND_WRITTEN, torch.cuda.current_stream().cuda_stream)
                self.launched(launch, Call({}, _with_memory((args, kwargs)), []))
            return run(kernel, *args, **kwargs)

        return watched


def _launch(name: str, stream: int) -> Launch:
    clocks, tick = _clocks(), next(_ticks)
    awaited = dict(clocks.host_sync_state)
    if stream == HOST:
        return Launch(name, stream, tick, awaited, awaited)
    clocks.update_seq_num(stream, tick)
    return Launch(name, stream, tick, dict(clocks.current_sync_states[stream]), awaited)


def _with_memory(nest: Any) -> list[Tensor]:
    plain = (leaf for leaf in tree_leaves(nest) if type(leaf) in (Tensor, torch.nn.Parameter))
    return [each for each in plain if each.layout is torch.strided and each.numel() and not each.is_meta]


@cache
def _clocks() -> StreamSynchronizations:
    """They run from the first call until the process ends, since torch cannot switch its tracing off."""
    # Importing the sanitizer starts its own callbacks, which take a traceback at every allocation.
    with mock.patch.object(CallbackRegistry, "add_callback"):
        from torch.cuda._sanitizer import StreamSynchronizations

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
