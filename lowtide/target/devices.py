"""The `Target`: what a plan is made for. Code that plans asks `target_of`, and never looks at a device's type."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import torch

from lowtide.target.gpus import Gpu, gpu_of


@dataclass(frozen=True)
class Target:
    """A CPU, or with `gpu` an accelerator that is modelled as that card."""

    gpu: Gpu | None = None
    has_float64: bool = True

    @property
    def is_cpu(self) -> bool:
        return self.gpu is None

    @property
    def card(self) -> Gpu:
        assert self.gpu
        return self.gpu

    @property
    def alignment(self) -> int:
        """That of torch's own allocator."""
        return 64 if self.is_cpu else 512


_CPU = Target()
_stand_in = ContextVar("stand_in", default=_CPU)


def target_of(device: torch.device) -> Target:
    return _stand_in.get() if device.type == "cpu" else _accelerator(device)


@contextmanager
def planning_for(target: Target) -> Iterator[None]:
    """Let CPU tensors stand for `target`'s. A torch that was built without CUDA cannot even trace fake GPU tensors."""
    token = _stand_in.set(target)
    try:
        yield
    finally:
        _stand_in.reset(token)


def most_rounding(nbytes: int, device: torch.device) -> int:
    """CUDA's caching allocator rounds up to 512 bytes, and does not split the last 1 MiB off a large block."""
    target = target_of(device)
    if target.is_cpu or nbytes <= 0:
        return 0
    return -nbytes % target.alignment + (1 << 20 if nbytes > 1 << 20 else 0)


@cache
def _accelerator(device: torch.device) -> Target:
    return Target(gpu_of(device), has_float64=device.type == "cuda")
