"""*Homes*: the memory on the host in which offloaded tensors wait.

An accelerator's homes are pinned while RAM lasts. Its others, and all of a CPU's, are mapped files. A file's pages
leave the process after each transfer, and are read ahead for the next.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lowtide.compat.storages import is_sole_holder, storage_at, tensor_on
from lowtide.errors import LowtideError
from lowtide.hosting.host_memory import spare_for_homes
from lowtide.units import size_text

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
_HAS_LIBC = os.name != "nt"
_TRIMMED_AFTER = 32 << 20
_dropped = 0

# The bytes of all homes, in "RAM" and in "files".
taken: Counter[str] = Counter()
_blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()


class _Block:
    """It keeps the `owner` of its memory alive."""

    def __init__(self, address: int, nbytes: int, place: str, owner: Any = None, release: Any = None) -> None:
        self.address, self.nbytes, self.place = address, nbytes, place
        _blocks[address] = self
        taken[place] += nbytes
        weakref.finalize(self, _Block._release, address, nbytes, place, owner, release).atexit = False

    @staticmethod
    def _release(address: int, nbytes: int, place: str, owner: Any, release: Any) -> None:
        taken[place] -= nbytes
        if release:
            release(address)


class Pool:
    """Keeps the memory of homes that are made at every step, since pinning takes longer than a transfer."""

    _shared: Any = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._idle: dict[Any, list[_Block]] = defaultdict(list)

    @classmethod
    def shared(cls) -> Pool:
        """It lives as long as the compiled code that holds it."""
        pool = cls._shared() or cls()
        cls._shared = weakref.ref(pool)
        return pool

    def new_home(self, tensor: Tensor, *, lasts: bool) -> Tensor:
        """One that `lasts` has its exact size. The others hold activations, whose sizes change with the batch."""
        if not tensor.numel():
            return new_home(tensor)
        # Only a stream's own later work is sure to follow the transfers that last used a block.
        stream = None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device)
        idle = self._idle[stream, lasts and tensor.nbytes]
        if fitting := [block for block in idle if block.nbytes >= tensor.nbytes]:
            idle.remove(block := min(fitting, key=lambda each: each.nbytes))
        else:
            idle.clear()
            block = _new_block(tensor.nbytes, tensor.device)
        home = _home_like(tensor, block)
        weakref.finalize(
            home.untyped_storage(), _give_back, weakref.ref(self), (stream, lasts and tensor.nbytes), block
        )
        return home


def _give_back(pool: weakref.ref[Pool], kind: Any, block: _Block) -> None:
    if alive := pool():
        alive._idle[kind].append(block)


def new_home(tensor: Tensor, device: torch.device | None = None, *, lasts: bool = True) -> Tensor:
    """An empty home for `tensor`, which serves its own device or another."""
    if not tensor.numel():
        return torch.empty_like(tensor, device="cpu")
    return _home_like(tensor, _new_block(tensor.nbytes, device or tensor.device))


def pinned_in_place(tensor: Tensor) -> Tensor | None:
    """A home on a CPU tensor's own memory. None if others would see writes to it, or if the driver refuses."""
    storage = tensor.untyped_storage()
    # NumPy marks what it views as not resizable. So is a mapped file, which is nobody's data once it has no name.
    is_private = not os.path.exists(name) if (name := storage.filename) else storage.resizable()
    is_all = storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
    if not (is_private and is_all and is_sole_holder(tensor)) or (name and tensor.nbytes > spare_for_homes()):
        return None
    block = _pinned(storage.data_ptr(), storage.nbytes(), storage)
    return _home_like(tensor, block) if block else None


def require_room(nbytes: int, device: torch.device, what: str) -> None:
    ram, disk = 0 if device.type == "cpu" else spare_for_homes(), shutil.disk_usage(tempfile.gettempdir()).free
    if nbytes > ram + disk:
        in_ram = "" if device.type == "cpu" else f"{size_text(ram)} of RAM and "
        raise LowtideError(
            f"the host has no room for {size_text(nbytes)} of {what}: {in_ram}{size_text(disk)} in "
            f"{tempfile.gettempdir()} are free. TMPDIR chooses another disk."
        )


def is_home(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _blocks


def read_ahead(home: Tensor) -> None:
    _advise(home, "MADV_WILLNEED")


def drop_pages(home: Tensor) -> None:
    """Of a file. Its copies are freed too, but glibc keeps those pages until it is asked for them."""
    global _dropped
    if _advise(home, "MADV_DONTNEED"):
        _dropped += home.nbytes
    if _dropped >= _TRIMMED_AFTER and hasattr(_libc(), "malloc_trim"):
        _dropped = 0
        _libc().malloc_trim(0)


def _home_like(tensor: Tensor, block: _Block) -> Tensor:
    return tensor_on(storage_at(block.address, tensor.nbytes, block), torch.empty_like(tensor, device="meta"))


def _new_block(nbytes: int, device: torch.device) -> _Block:
    if device.type != "cpu" and nbytes <= spare_for_homes():
        if device.type != "cuda":
            storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
            return _Block(storage.data_ptr(), nbytes, "RAM", storage)
        pages = mmap.mmap(-1, nbytes)  # torch's allocator would round the size up to a power of two
        if block := _pinned(_address_of(pages), nbytes, pages):
            return block
    return _file(nbytes)


def _pinned(address: int, nbytes: int, owner: mmap.mmap | UntypedStorage) -> _Block | None:
    if not torch.cuda.is_available():
        return None
    runtime, card = torch.cuda.cudart(), torch.cuda.current_device()

    def register() -> bool:
        torch.cuda.set_device(card)
        return runtime.cudaHostRegister(address, nbytes, _FOR_ALL_DEVICES) == runtime.cudaError.success

    # CUDA keeps a refusal as the thread's last error, which torch would raise at that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        is_pinned = thread.submit(register).result()
    return _Block(address, nbytes, "RAM", owner, runtime.cudaHostUnregister) if is_pinned else None


def _file(nbytes: int) -> _Block:
    try:
        with tempfile.TemporaryFile(prefix="lowtide-home-") as file:
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a signal later
                os.posix_fallocate(file.fileno(), 0, nbytes)
            return _mapped(file.fileno(), nbytes)
    except OSError as error:
        raise LowtideError(
            f"the host has no room for a tensor of {size_text(nbytes)} in {tempfile.gettempdir()}: {error}. TMPDIR "
            "chooses another disk."
        ) from error


def _mapped(descriptor: int, nbytes: int) -> _Block:
    """Python's own mapping keeps a descriptor open, and a POSIX process has too few for all of a model's tensors."""
    if not _HAS_LIBC:
        pages = mmap.mmap(descriptor, nbytes)
        return _Block(_address_of(pages), nbytes, "files", pages)
    address = _libc().mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return _Block(address, nbytes, "files", release=lambda start: _libc().munmap(start, nbytes))


def _address_of(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


def _advise(home: Tensor, advice: str) -> bool:
    """Only for files. Anonymous memory that is marked as not needed would lose its contents."""
    block = _blocks.get(home.untyped_storage().data_ptr())
    if not (block and block.place == "files" and hasattr(mmap, advice)):
        return False
    return not _libc().madvise(block.address, block.nbytes, getattr(mmap, advice))


@cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, number, number, number, ctypes.c_long], pointer
    libc.munmap.argtypes, libc.madvise.argtypes = [pointer, size], [pointer, size, number]
    return libc
