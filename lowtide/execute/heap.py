"""Keeps glibc from giving a loop's memory back to the kernel after every shard."""

from __future__ import annotations

import ctypes
import platform
from functools import cache

# The largest block whose release still raises glibc's thresholds.
_BYTES = (32 << 20) - (64 << 10)


@cache
def keep_freed_memory() -> None:
    """Free one large block that was never touched, as any program with large tensors does sooner or later.

    glibc trims its heap once twice the largest block that it has freed is unused. A plan in loops has only small
    blocks, so each shard would fault all its pages in again. After this, up to 64 MiB stay with the process.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_BYTES))))
