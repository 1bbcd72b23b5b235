"""Plain tensors whose memory comes later, and the calls of C functions that could tell."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, any_torch_dispatch_mode_on_stack

from lowtide.compat.subclass import adopt, as_on_a_new_thread
from lowtide.compat.symbolic import without_function_modes

is_under_a_mode = any_torch_dispatch_mode_on_stack

# After one of these, code can reach a tensor's memory at any time.
_EXPOSING = {"data_ptr", "const_data_ptr", "untyped_storage", "numpy", "_to_dlpack", "_to_dlpack_versioned"}
# These use tensors without going through the dispatcher, or take the device's earlier work to be queued.
_UNDISPATCHED = {"tolist", "apply_", "map_", "map2_", "run_backward", "tensor", "as_tensor", "asarray", "new_tensor"}
_UNDISPATCHED |= {"_pop_torch_dispatch_stack"}  # as in printing a tensor
_UNDISPATCHED |= {"record", "_cuda_synchronize", "_accelerator_synchronizeDevice", "synchronize", "wait", "wait_stream"}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device)


def unfilled(layout: Layout) -> Tensor:
    """A tensor on an empty storage of its own."""
    return view_of(torch.empty(0, dtype=layout.dtype, device=layout.device), layout)


def view_of(base: Tensor, layout: Layout) -> Tensor:
    """The offset counts from that of `base`. Unlike ATen's views, it does not check the storage's size."""
    return torch._C._dynamo.guards._reinterpret_tensor(base, layout.shape, layout.stride, layout.offset)  # type: ignore[attr-defined]


def on_storage(storage: UntypedStorage, layout: Layout) -> Tensor:
    empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
    return empty.set_(storage, layout.offset, layout.shape, layout.stride)


def move_to(tensor: Tensor, storage: UntypedStorage) -> None:
    with torch.inference_mode(tensor.is_inference()):
        adopt(tensor, on_storage(storage, layout_of(tensor)))


def identity_of(storage: UntypedStorage) -> int:
    return storage._cdata


def count_tensors_on(identity: int) -> int:
    """The caller holds the storage's Python object, which is not counted."""
    return torch._C._storage_Use_Count(identity) - 1


def is_any_unused(identities: Iterable[int]) -> bool:
    return 1 in map(torch._C._storage_Use_Count, identities)


@contextmanager
def outside_the_recording() -> Iterator[None]:
    """Leave all modes but those that compiled code runs under, such as the stand-in GPU's."""
    kept = [mode for mode in _get_current_dispatch_mode_stack() if mode.ignore_compile_internals()]
    with without_function_modes(), as_on_a_new_thread(), ExitStack() as stack:
        for mode in kept:
            stack.enter_context(mode)
        yield


def exposes_memory(function: Any) -> bool:
    return function.__name__ in _EXPOSING


def needs_earlier_ops(function: Any) -> bool:
    """Whether a C function may use a tensor unseen, or may change how ops run, as choosing a stream does."""
    owner = function.__self__
    module = "torch" if isinstance(owner, Tensor) else function.__module__ or type(owner).__module__
    return _needs_earlier_ops(module, function.__name__)


@cache
def _needs_earlier_ops(module: str, name: str) -> bool:
    package = module.partition(".")[0]
    if name in _EXPOSING or name in _UNDISPATCHED:
        return True
    if package == "torch":
        return name != "_set_grad_enabled" and ("_set" in name or name.endswith("xchangeDevice"))
    return package not in sys.stdlib_module_names
