"""Tensors that get their memory later."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def hollow(cls: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor with no memory. C++ that asks for its address gets an error, and not a null pointer."""
    offset = like.storage_offset()
    tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor  # type: ignore[return-value]


def adopt(tensor: Tensor, plain: Tensor) -> None:
    """Give `tensor` the memory, shape and strides of `plain`. Its class, history and version stay."""
    with torch._C._DisableTorchDispatch():
        tensor.data = plain


def without_class(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, unknown to autograd."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.alias.default(tensor)


def sharing_its_version(tensor: Tensor) -> Tensor:
    """The same, and a write to either counts as a change of both."""
    with torch._C._DisableTorchDispatch():
        return tensor.detach()


def expect_changes(tensor: Tensor, dims: list[int]) -> None:
    """Have Dynamo compile for any size of these dimensions, where the code allows it."""
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """ATen's own definition of `op` in terms of others, if autograd would have used that."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return partial(op._op_dk, key) if is_composite else None


def without_subclass_functions() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def without_function_mode(kind: type) -> Iterator[None]:
    """Leave the innermost `TorchFunctionMode`, if it is of this kind."""
    is_on = isinstance(torch.overrides._get_current_function_mode(), kind)
    with torch.overrides._pop_mode_temporarily() if is_on else nullcontext():
        yield


def has_own_functions(kind: type) -> bool:
    """Whether tensors of this type take over calls in `__torch_function__`."""
    return kind is not Tensor and getattr(kind, "__torch_function__", NO_TORCH_FUNCTION) is not NO_TORCH_FUNCTION


@contextmanager
def as_on_a_new_thread() -> Iterator[None]:
    """Leave `__torch_dispatch__`, and the caller's autocast, modes and transforms. Dynamo would trace them or stop."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(*_first_dispatch_keys()),
        torch._C._EnableTorchFunction(),
    ):
        yield


@cache
def _first_dispatch_keys() -> tuple[Any, Any]:
    def keys() -> tuple[Any, Any]:
        return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(keys).result()


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Compute as the forward would have, whatever autocast, transform or fake mode the reader is in."""
    with (
        unset_fake_temporarily(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
    ):
        yield
