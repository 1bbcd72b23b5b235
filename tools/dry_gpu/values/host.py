"""The device's tensors and draws, as the CPU sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
SHORT = (torch.float16, torch.bfloat16)


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def widened(tensor: Tensor) -> Tensor:
    """`tensor` on the host, with 16-bit types as float32. A GPU's kernels also compute in float32 and round once."""
    return on_host(tensor).float() if tensor.dtype in SHORT else on_host(tensor)


def to_device(result: Any, source: Tensor) -> Any:
    if not isinstance(result, Tensor):
        return result
    dtype = source.dtype if result.is_floating_point() else result.dtype
    moved = torch.empty_like(result, dtype=dtype, device=source.device)
    on_host(moved).copy_(result)
    return moved


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the CPU's generator from the CUDA one's seed and offset.

    Draws then repeat as a GPU's do, with other values.
    """
    if seed is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
