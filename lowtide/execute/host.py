"""Homes for tensors away from their device, and the transfers to and from them.

An accelerator's tensors live in pinned memory and travel on a stream of their own. A CPU's live in a mapped file,
whose pages leave the process after each transfer and are read ahead of the next.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from collections import deque
from functools import cache
from typing import Any

import torch
from torch import Tensor

# The address of each home, and whether it is a file.
_homes: dict[int, bool] = {}
# For each tensor on its way to an accelerator, by the address of its home, the end of its transfer.
_arrivals: dict[int, torch.Event] = {}
# The ends of the last transfers back. A tensor's memory is free only after its own, so the host must not run far ahead.
_departures: deque[torch.Event] = deque()
_MOST_DEPARTURES = 4


def is_home(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _homes


def evict(tensor: Tensor) -> Tensor:
    """A new home with `tensor`'s contents."""
    in_file = _homes.get(tensor.untyped_storage().data_ptr(), True) if tensor.is_cpu else False
    layout = torch.empty_like(tensor, device="meta")
    if in_file:
        home = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            _file(layout.nbytes), 0, layout.shape, layout.stride()
        )
    else:
        home = torch.empty_strided(layout.shape, layout.stride(), dtype=tensor.dtype, device="cpu", pin_memory=True)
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
        _departures.append(_transfer(home, tensor, tensor.device))
        tensor.record_stream(_stream(tensor.device))
        if len(_departures) > _MOST_DEPARTURES:
            _departures.popleft().synchronize()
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
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a signal later
            os.posix_fallocate(file.fileno(), 0, nbytes)
        return torch.UntypedStorage.from_file(file.name, shared=True, nbytes=nbytes)


def _leave(home: Tensor) -> None:
    _advise(home, "MADV_DONTNEED")


def _advise(home: Tensor, advice: str) -> None:
    storage = home.untyped_storage()
    # Only ever on our files: anonymous memory that is not needed reads back as zeros.
    if _homes.get(storage.data_ptr()) and hasattr(mmap, advice):
        _libc().madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), getattr(mmap, advice))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
