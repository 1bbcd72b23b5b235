"""torch's copy-on-write storages."""

from __future__ import annotations

import torch
from torch import Tensor


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A clone that shares `tensor`'s memory. The first of the two to be written moves to new memory.

    None if that memory is not torch's to move: a file's, another process's, or one that NumPy views.
    """
    if not tensor.untyped_storage().resizable():
        return None
    try:
        return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None


def address_of(tensor: Tensor) -> int:
    """`data_ptr()`, which would count as a write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]
