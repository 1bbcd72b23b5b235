"""*Homes*: the memory on the host in which offloaded tensors wait.

An accelerator's homes are pinned. A CPU's are mapped files, whose pages leave the process after each transfer and are
read ahead for the next.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

# The address of each home, and whether it is a file.
_homes: dict[int, bool] = {}
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
_CAN_OPEN_TWICE = os.name != "nt"  # a temporary file


def is_home(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _homes


def new_home(tensor: Tensor, *, lasts: bool) -> Tensor:
    """An empty home for `tensor`. Unless it `lasts`, it serves one step, and torch keeps pinned memory for the next."""
    in_file = tensor.is_cpu and _homes.get(tensor.untyped_storage().data_ptr(), True)
    if not tensor.numel() or not (lasts or in_file):
        return torch.empty_like(tensor, device="cpu", pin_memory=not in_file)
    memory = _file(tensor.nbytes, lasts=lasts) if in_file else _pinned(tensor.nbytes)
    layout = torch.empty_like(tensor, device="meta")
    home = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, 0, layout.shape, layout.stride())
    _homes[home.data_ptr()] = in_file
    weakref.finalize(home.untyped_storage(), _homes.pop, home.data_ptr(), None)
    return home


def read_ahead(home: Tensor) -> None:
    _advise(home, "MADV_WILLNEED")


def drop_pages(home: Tensor) -> None:
    _advise(home, "MADV_DONTNEED")


def _file(nbytes: int, *, lasts: bool) -> Any:
    with tempfile.NamedTemporaryFile(prefix="lowtide-state-" if lasts else "lowtide-activation-") as file:
        file.truncate(nbytes)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a signal later
            os.posix_fallocate(file.fileno(), 0, nbytes)
        # Python's mapping keeps a descriptor open, and a process has too few for all of an optimizer's state. torch's
        # keeps none, but it opens the file again, and counts as an allocation. Either outlives the file's name.
        if lasts and _CAN_OPEN_TWICE:
            return UntypedStorage.from_file(file.name, shared=True, nbytes=nbytes)
        return _storage_over(mmap.mmap(file.fileno(), nbytes))


def _pinned(nbytes: int) -> UntypedStorage:
    """Pinned memory of exactly `nbytes`. It is mapped here, because torch's allocator rounds up to a power of two."""
    if not torch.cuda.is_available():
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
    pages, runtime = mmap.mmap(-1, nbytes), torch.cuda.cudart()
    storage = _storage_over(pages)
    torch.cuda.check_error(runtime.cudaHostRegister(storage.data_ptr(), nbytes, _FOR_ALL_DEVICES))
    # The finalizer holds the pages, which must outlive their registration.
    weakref.finalize(
        storage, lambda start, _: runtime.cudaHostUnregister(start), storage.data_ptr(), pages
    ).atexit = False
    return storage


def _storage_over(pages: Any) -> UntypedStorage:
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def _advise(home: Tensor, advice: str) -> None:
    storage = home.untyped_storage()
    # Only for files. Anonymous memory that is marked as not needed would lose its contents.
    if _homes.get(storage.data_ptr()) and hasattr(mmap, advice):
        _libc().madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), getattr(mmap, advice))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
