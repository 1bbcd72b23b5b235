"""Telling Inductor how a traced tensor lies in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def with_strides(tensor: Tensor, stride: Sequence[Any] | None) -> Tensor:
    """`tensor`, or a copy of it if it is laid out otherwise. Inductor writes a result straight into that copy."""
    if stride is None:
        return tensor
    dims = zip(tensor.shape, tensor.stride(), stride, strict=True)
    if all(statically_known_true(size <= 1) or actual == wanted for size, actual, wanted in dims):
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def shifted(fake: Tensor) -> Tensor:
    """A fake tensor like `fake` that starts one element into its storage, so no kernel takes it to be aligned."""
    span = 1 + sum((size - 1) * step for size, step in zip(fake.shape, fake.stride(), strict=True))
    return fake.new_empty(span + 1).as_strided(fake.shape, fake.stride(), 1).detach()
