"""Choosing where generated code gets its buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.inductor import names_of

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype, torch.device], "Tensor | None"]

# The names by which a wrapper asks for memory on each kind of device.
ALLOCATORS = {f"empty_strided_{kind}": torch.device(kind) for kind in ("cpu", "cuda", "xpu")}


def ask_first(generated: Any, allocate: Allocate) -> None:
    """From now on `generated` calls its own allocator only when `allocate` gives None."""
    names = names_of(generated)
    for name in ALLOCATORS.keys() & names.keys():
        if not isinstance(names[name], partial):  # equal code shares one module
            names[name] = partial(_either, allocate, names[name], ALLOCATORS[name])


def _either(allocate: Allocate, own: Callable[..., Tensor], device: torch.device, *request: Any) -> Tensor:
    shape, stride, dtype = request
    tensor = allocate(shape, stride, dtype, device)
    return own(*request) if tensor is None else tensor
