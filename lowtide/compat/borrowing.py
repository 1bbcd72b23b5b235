"""Keeps a tensor's present values without copying them, through torch's copy-on-write storages.

Whoever asks such a storage for an address to write to gets a copy, so `.data`, NumPy and fused kernels are noticed too.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from lowtide.compat.subclass import as_on_a_new_thread
from lowtide.compat.unfilled import layout_of, on_storage

_C: Any = torch._C
_by_address: WeakValueDictionary[tuple[torch.device, int], UntypedStorage] = WeakValueDictionary()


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
    return _C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize


def can_borrow(tensor: Tensor) -> bool:
    """False if somebody may have its address already, or if a write would have to copy far more than `tensor`.

    NumPy marks the storage as one that cannot be resized. DLPack leaves no mark, but holds a tensor on the storage.
    """
    storage, base = tensor.untyped_storage(), tensor._base
    if not storage.resizable() or storage.nbytes() > 2 * tensor.nbytes:
        return False
    if _C._is_cow_tensor(tensor):  # asking for the address would have ended that
        return True
    holders = _C._storage_Use_Count(storage._cdata) - 1  # without `storage` itself
    if base is None:
        return (holders, tensor._use_count()) == (1, 1)  # type: ignore[attr-defined]
    return (holders, tensor._use_count(), base._use_count()) == (2, 1, 2)  # type: ignore[attr-defined]


class _Lender:
    """Owns borrowed memory. At its end the original is an ordinary storage again, since `resize_` breaks any other."""

    def __init__(self, original: Tensor, clone: Tensor | None) -> None:
        self._original = weakref.ref(original.untyped_storage())
        self._owner: Tensor | None = original.detach() if clone is None else clone
        self._address = _C._data_address(original)

    @torch.compiler.disable
    def __del__(self) -> None:
        self._owner = None
        if (storage := self._original()) is not None and _is_unmoved(storage, self._address):
            storage.data_ptr()


def _is_unmoved(storage: UntypedStorage, address: int) -> bool:
    """One that has moved may be on loan again, at its new address."""
    with as_on_a_new_thread():
        return _C._data_address(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)) == address


def borrow(tensor: Tensor) -> Tensor | None:
    """A tensor that must only be read. None if the allocator does not allow it, as that of pinned memory may not."""
    with as_on_a_new_thread(), torch.no_grad():
        if (lender := lazy_clone(tensor)) is None:
            return None
        key = tensor.device, _C._data_address(lender)
        if (storage := _by_address.get(key)) is None:
            # Generated kernels ask for a writable address even to read, so they get a storage that cannot tell.
            storage = _C._construct_storage_from_data_pointer(key[1], key[0], lender.untyped_storage().nbytes())
            storage.lender, _by_address[key] = _Lender(tensor, lender), storage
        return on_storage(storage, layout_of(tensor))


@contextmanager
def only_reading(inputs: Sequence[Any], written: Collection[int]) -> Iterator[None]:
    """Around a graph that writes only to the inputs at `written`. Its kernels must not move any that is lent."""
    lent = _lent_among(inputs) if _by_address else {}
    for storage in _lent_among(inputs[position] for position in written) if lent else ():
        lent.pop(storage)
    for storage in lent:
        storage.lender = None
    try:
        yield
    finally:
        with as_on_a_new_thread() if lent else nullcontext():
            for storage, tensor in lent.items():
                storage.lender = _Lender(tensor, lazy_clone(tensor))


def _lent_among(values: Iterable[Any]) -> dict[Any, Tensor]:
    """By the storage that their borrowers have."""
    tensors = (each for each in values if type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided)
    shared = (each for each in tensors if not each.is_meta and _C._is_cow_tensor(each))
    found = {_by_address.get((each.device, _C._data_address(each))): each for each in shared}
    return {storage: tensor for storage, tensor in found.items() if storage is not None}
