"""Calls of real kernels on tensors of a few elements. They show what fake and meta tensors cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.schemas import OpOverload, argument_names
from lowtide.graph.ir import map_leaves
from lowtide.graph.sizes import memory_order

LONGEST = 2


def tiny_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] = (), fill: int = 0
) -> Tensor:
    """Each length is cut short. Given `strides`, it keeps their order, and the dimensions that they expand."""
    shape, strides = [min(size, LONGEST) for size in shape], strides or [1] * len(shape)
    stored = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    tensor = torch.empty_permuted(stored, memory_order(strides), dtype=dtype, device=device)
    return (tensor.fill_(fill) if fill else tensor.zero_()).expand(shape)


def attempt(
    call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], shrink: Callable[[Any], Any]
) -> Any:
    """The result or the error of `call`, with `shrink` applied to all its arguments but those that name dimensions."""

    def shrunk(name: str, argument: Any) -> Any:
        return argument if name.startswith("dim") else map_leaves(argument, shrink)

    names = argument_names(call) if isinstance(call, OpOverload) else [""] * len(args)
    try:
        return call(*map(shrunk, names, args), **{name: shrunk(name, each) for name, each in kwargs.items()})
    except Exception as error:
        return error.with_traceback(None)  # its frames would keep the caller's tensors in a cycle
