"""Tensors that get their memory later."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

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
