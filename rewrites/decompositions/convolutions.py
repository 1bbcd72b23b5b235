"""The weight gradient of a convolution over few channels, such as an image's three, taken with the channels last.

Otherwise oneDNN pads the input to 16 channels, and that copy is often a network's peak on a CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowtide.target.devices import target_of

_BACKWARD = torch.ops.aten.convolution_backward.default
_FEW_CHANNELS = 4


def with_unpadded_images(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    return {**table, _BACKWARD: partial(_backward, table.get(_BACKWARD))}


def _backward(usual: Any, gradient: Tensor, image: Tensor, weight: Tensor, *settings: Any) -> Any:
    *_, transposed, _, groups, wanted = settings
    is_plain = target_of(image.device).is_cpu and image.dim() == 4 and groups == 1 and not transposed
    if not is_plain or wanted[0] or not wanted[1] or image.size(1) > _FEW_CHANNELS or _is_last(image):
        return usual(gradient, image, weight, *settings) if usual else NotImplemented
    gradient, image = (each.contiguous(memory_format=torch.channels_last) for each in (gradient, image))
    _, of_weight, of_bias = _BACKWARD(gradient, image, weight, *settings)
    return None, of_weight if _is_last(weight) else of_weight.contiguous(), of_bias


def _is_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last)
