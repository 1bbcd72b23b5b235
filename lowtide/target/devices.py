"""Which kind of device the models take a tensor to be on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_as_if_on_gpu = ContextVar("as_if_on_gpu", default=False)


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and not _as_if_on_gpu.get()


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def most_rounding(nbytes: int, device: torch.device) -> int:
    """CUDA's caching allocator rounds up to 512 bytes, and does not split the last 1 MiB off a large block."""
    if is_cpu(device) or nbytes <= 0:
        return 0
    return -nbytes % 512 + (1 << 20 if nbytes > 1 << 20 else 0)


@contextmanager
def as_if_on_gpu() -> Iterator[None]:
    """Plan for a GPU. A torch that was built without CUDA cannot even trace fake tensors on one."""
    token = _as_if_on_gpu.set(True)
    try:
        yield
    finally:
        _as_if_on_gpu.reset(token)
