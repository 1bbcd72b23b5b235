"""Tensors on memory that torch did not allocate, and changing what a tensor is while it keeps its identity."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C


def storage_at(address: int, nbytes: int, owner: Any, device: torch.device | None = None) -> UntypedStorage:
    """It keeps the `owner` of that memory alive."""
    storage = _C._construct_storage_from_data_pointer(address, device or torch.device("cpu"), nbytes)
    storage.owner = owner
    return storage


def tensor_on(storage: UntypedStorage, like: Tensor) -> Tensor:
    """With the type, shape, strides and offset of `like`."""
    empty: Any = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def of_class(kind: type[Tensor], tensor: Tensor) -> Tensor:
    """A leaf on the same memory."""
    return Tensor._make_subclass(kind, tensor)


def is_sole_holder(tensor: Tensor) -> bool:
    """Whether no other tensor has its storage."""
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2  # the tensor, and the Python storage


def is_held_by_torch(tensor: Tensor) -> bool:
    """As by an autograd graph, DDP, TorchScript or a view. Those would go on with what it was before a swap."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def swap(a: Tensor, b: Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a tensor that a compiler has a weak reference to."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    _C._swap_tensor_impl(a, b)


def become(leaf: Tensor, other: Tensor) -> None:
    """`leaf` takes the class, attributes and memory of `other`. It keeps its hooks, and whether it is trained."""
    other.requires_grad_(leaf.requires_grad)
    hooks, later_hooks = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    swap(leaf, other)
    if hooks is not None:
        leaf._backward_hooks = hooks
    if later_hooks is not None:
        leaf._post_accumulate_grad_hooks = later_hooks


def change_only_shape(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an op such as `t_` on a wrapper itself."""
    with _C._DisableTorchDispatch():
        return op(*args, **kwargs)
