"""Keeps offloaded tensors in a *home* on the host, and transfers them to and from their device.

An accelerator's homes are pinned memory, and its transfers use a stream of their own. A CPU's homes are mapped files,
whose pages leave the process after each transfer and are read ahead for the next.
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
from torch import Tensor

# The address of each home, and whether it is a file.
_homes: dict[int, bool] = {}
# For each tensor on its way to an accelerator, by the address of its home, the end of its transfer.
_arrivals: dict[int, torch.Event] = {}
# The same for each tensor on its way back.
_departures: dict[int, torch.Event] = {}
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def is_home(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _homes


def evict(tensor: Tensor) -> Tensor:
    """A new home with `tensor`'s contents."""
    in_file = _homes.get(tensor.untyped_storage().data_ptr(), True) if tensor.is_cpu else False
    return _settled(_file(tensor.nbytes) if in_file else _pinned(tensor.nbytes), tensor, in_file=in_file)


def _settled(memory: Any, tensor: Tensor, *, in_file: bool) -> Tensor:
    layout = torch.empty_like(tensor, device="meta")
    home = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, 0, layout.shape, layout.stride())
    _homes[home.data_ptr()] = in_file
    weakref.finalize(home.untyped_storage(), _homes.pop, home.data_ptr(), None)
    _leave(home.copy_(tensor))
    return home


def fetch(home: Tensor, device: torch.device) -> Tensor:
    """Start to bring `home` to `device`. The result holds nothing until `arrive`."""
    tensor = torch.empty_like(home, device=device)
    if device.type == "cpu":
        _advise(home, "MADV_WILLNEED")
    else:
        _arrivals[home.data_ptr()] = _transfer(tensor, home, tensor.device)
    return tensor


def arrive(tensor: Tensor, home: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor.copy_(home)
    torch.accelerator.current_stream(tensor.device).wait_event(_arrivals.pop(home.data_ptr()))
    return tensor


def store(home: Tensor, tensor: Tensor) -> Tensor:
    """Start to take `tensor` back. Only after `drain` may the host read `home`."""
    if tensor.is_cpu:
        _leave(home.copy_(tensor))
    else:
        _departures[home.data_ptr()] = _transfer(home, tensor, tensor.device)
    return home


def depart(tensor: Tensor, home: Tensor) -> None:
    """Make the device, but not the host, wait until `store` has ended. `tensor`'s memory can then be reused."""
    if not tensor.is_cpu:
        torch.accelerator.current_stream(tensor.device).wait_event(_departures.pop(home.data_ptr()))


def stash(tensor: Tensor) -> Tensor:
    """Start to take an activation to a home that lasts for one step. torch keeps the pinned memory for the next."""
    if not tensor.is_cpu:
        return store(torch.empty_like(tensor, device="cpu", pin_memory=True), tensor)
    if not tensor.numel():
        return tensor.clone()
    with tempfile.TemporaryFile(prefix="lowtide-activation-") as file:
        _reserve(file, tensor.nbytes)
        pages = mmap.mmap(file.fileno(), tensor.nbytes)
    return _settled(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), tensor, in_file=True)


def stashed(home: Tensor, tensor: Tensor) -> Tensor:
    depart(tensor, home)
    return home


def drain(device: torch.device) -> None:
    if device.type != "cpu":
        _stream(device).synchronize()


def _transfer(target: Tensor, source: Tensor, device: torch.device) -> torch.Event:
    stream = _stream(device)
    stream.wait_stream(torch.accelerator.current_stream(device))
    with stream:
        target.copy_(source, non_blocking=True)
    return stream.record_event()


@cache
def _stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _file(nbytes: int) -> Any:
    with tempfile.NamedTemporaryFile(prefix="lowtide-state-") as file:  # its mapping outlives its name
        _reserve(file, nbytes)
        return torch.UntypedStorage.from_file(file.name, shared=True, nbytes=nbytes)


def _reserve(file: Any, nbytes: int) -> None:
    file.truncate(nbytes)
    if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a signal later
        os.posix_fallocate(file.fileno(), 0, nbytes)


def _pinned(nbytes: int) -> Any:
    """Pinned memory of exactly `nbytes`. It is mapped here, because torch's allocator rounds up to a power of two."""
    if not torch.cuda.is_available():
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
    pages, runtime = mmap.mmap(-1, nbytes), torch.cuda.cudart()
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    torch.cuda.check_error(runtime.cudaHostRegister(storage.data_ptr(), nbytes, _FOR_ALL_DEVICES))
    # The finalizer holds the pages, which must outlive their registration.
    weakref.finalize(
        storage, lambda start, _: runtime.cudaHostUnregister(start), storage.data_ptr(), pages
    ).atexit = False
    return storage


def _leave(home: Tensor) -> None:
    _advise(home, "MADV_DONTNEED")


def _advise(home: Tensor, advice: str) -> None:
    storage = home.untyped_storage()
    # Only for files. Anonymous memory that is marked as not needed would lose its contents.
    if _homes.get(storage.data_ptr()) and hasattr(mmap, advice):
        _libc().madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), getattr(mmap, advice))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
