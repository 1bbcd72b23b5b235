"""Tensors without memory of their own, and copies that cost nothing until someone writes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def hollow(cls: type[T], shape: Sequence[int], stride: Sequence[int], offset: int, dtype: Any, device: Any) -> T:
    return Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)  # type: ignore[return-value]


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that shares memory with `tensor` until one of them is written, by whatever means."""
    tensor, storage = tensor.detach(), tensor.untyped_storage()
    # Copy-on-write moves the storage that is written first, which memory shared with NumPy or a process must not do.
    is_private = storage.resizable() and not (tensor.is_cpu and storage.is_shared())
    if is_private and storage.nbytes() <= 2 * tensor.nbytes:
        try:
            clone = torch._lazy_clone(tensor)
        except RuntimeError:  # the memory is not the allocator's own
            return tensor.clone()
        vars(storage)["resize_"] = partial(_resize_unshared, weakref.ref(storage))
        return clone
    return tensor.clone()


def _resize_unshared(reference: weakref.ref[Any], nbytes: int) -> Any:
    """FSDP frees a gathered weight by resizing it. torch would leave it marked as shared, and fail on a write."""
    storage: Any = reference()
    vars(storage).pop("resize_", None)
    storage.data_ptr()  # counts as a write
    return storage.resize_(nbytes)


def view_tracking_off() -> Any:
    return torch._C._AutoDispatchBelowADInplaceOrView()


def restride(tensor: Tensor, like: Tensor) -> None:
    """Give a hollow tensor the shape and strides of `like`."""
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
