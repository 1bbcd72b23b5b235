"""What a process can ask about the stand-in that it runs on."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tools.dry_gpu.build import LIBRARY

# Environment variables, so that they reach the driver and child processes.
CARD, VALUES, HOST_RAM = "DRY_GPU_CARD", "DRY_GPU_VALUES", "DRY_GPU_HOST_RAM"


def is_active() -> bool:
    return CARD in os.environ


def computes_values() -> bool:
    return VALUES in os.environ


def syncs() -> int:
    """How often the host has waited for the device."""
    return _variable("dry_gpu_syncs").value


def copies() -> bool:
    return _variable("dry_gpu_largest_copy").value != 0


@contextmanager
def copying_up_to(nbytes: int) -> Iterator[None]:
    """The driver skips larger copies."""
    largest = _variable("dry_gpu_largest_copy")
    before, largest.value = largest.value, nbytes
    try:
        yield
    finally:
        largest.value = before


@cache
def _variable(name: str) -> ctypes.c_long:
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), name)
