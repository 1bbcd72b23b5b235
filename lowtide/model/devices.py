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


@contextmanager
def as_if_on_gpu() -> Iterator[None]:
    """Plan for a GPU. A torch that was built without CUDA cannot even trace fake tensors on one."""
    token = _as_if_on_gpu.set(True)
    try:
        yield
    finally:
        _as_if_on_gpu.reset(token)
