"""Whether anything else can see a tensor, from Python's and ATen's reference counts.

Compiled frames call the public functions as they load a graph's inputs, so Dynamo must not trace them.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from lowtide.execute import failures


def _storage_holders(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)


def _tensor_holders(container: Any, key: Any) -> tuple[int, int]:
    return sys.getrefcount(container[key]), container[key]._use_count()


def _owns_storage(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # NumPy and other processes hold memory without holding the storage.
    foreign = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
    del storage
    return not foreign and not tensor.is_inference() and _storage_holders(tensor) == _SOLE_STORAGE


@torch.compiler.disable
def take(container: Any, key: Any) -> Tensor:
    """`container[key]` if only the container holds it, and otherwise a copy: either may be overwritten."""
    if _tensor_holders(container, key) == _SOLE_TENSOR and _owns_storage(container[key]):
        return container[key]
    return _copy(container[key])


@torch.compiler.disable
def with_own_storage(tensor: Tensor) -> Tensor:
    """`tensor`, moved to a storage of its own if another tensor shares its present one."""
    if not _owns_storage(tensor):
        tensor.data = _copy(tensor)
    return tensor


@torch.compiler.disable
def without_gradient(tensor: Tensor) -> Tensor:
    tensor.grad = None
    return tensor


@torch.compiler.disable
def with_gradient_aside(tensor: Tensor) -> Tensor:
    failures.set_gradient_aside(tensor)
    return tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


# The counts of an unshared tensor depend on the versions of Python and torch, so they are measured.
_SOLE_TENSOR = _tensor_holders([torch.empty(1, device="cpu")], 0)
_SOLE_STORAGE = _storage_holders(torch.empty(1, device="cpu"))
