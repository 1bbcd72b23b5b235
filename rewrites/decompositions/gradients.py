"""The gradients of max pooling and of padding stay single ops, which can run on a tile.

Inductor's forms of them address a whole image. A segment still gets those forms when it is compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.reflection_pad1d_backward.default,
    aten.reflection_pad2d_backward.default,
    aten.reflection_pad3d_backward.default,
)


def with_local_gradients(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    return {**table, **{op: partial(_without_the_image, op) for op in _GRADIENTS if op in table}}


def _without_the_image(op: Any, gradient: Tensor, image: Tensor, *settings: Any) -> Any:
    """They read only its shape, so forward need not save it."""
    if all(step == 0 or size == 1 for step, size in zip(image.stride(), image.shape, strict=True)):
        return NotImplemented
    return op(gradient, torch.zeros((), dtype=image.dtype, device=image.device).expand(image.shape), *settings)
