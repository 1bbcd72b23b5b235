"""Convolutions of one volume on a CPU that go to oneDNN whatever their size.

torch judges a convolution's size by the first four dimensions of its input, so it takes many volumes for small. It then
writes out every window, in 27 times the volume's memory and five to thirty times the time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SMALL_INPUT = 20480


def is_unfolded(image: Sequence[int], weight: Sequence[int], groups: int) -> bool:
    """Whether torch writes out the windows of a float32 convolution on tensors of these shapes."""
    return image[0] == groups == 1 and min(weight[-2:]) <= 3 and math.prod(image[:4]) <= _SMALL_INPUT


def _like(result: Tensor, image: Tensor) -> Tensor:
    is_last = image.is_contiguous(memory_format=torch.channels_last_3d)
    return result.contiguous(memory_format=torch.channels_last_3d if is_last else torch.contiguous_format)


def _convolution(image: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, is_transposed, more, groups = settings
    if is_transposed:
        transposed = torch.ops.mkldnn._convolution_transpose_pointwise
        return _like(transposed(image, weight, bias, padding, more, stride, dilation, groups, "none", [], ""), image)
    return _like(aten.mkldnn_convolution(image, weight, bias, padding, stride, dilation, groups), image)


def _backward(gradient: Tensor, image: Tensor, weight: Tensor, *settings: Any) -> list[Tensor | None]:
    is_small = is_unfolded(image.shape, weight.shape, settings[-2])
    given = [each.to_mkldnn() if is_small else each for each in (gradient, image)]
    found = aten.convolution_backward(*given, weight, *settings)
    return _as_declared([each.to_dense() if each is not None else None for each in found], image, settings[-1])


def _as_declared(gradients: Sequence[Any], image: Tensor, wanted: Sequence[bool]) -> Any:
    forms = (lambda x: _like(x, image)), Tensor.contiguous, Tensor.contiguous
    return tuple(
        form(each) if is_wanted else None for each, form, is_wanted in zip(gradients, forms, wanted, strict=True)
    )


def _blank_backward(gradient: Tensor, image: Tensor, *settings: Any) -> Any:
    return _as_declared(aten.convolution_backward(gradient, image, *settings), image, settings[-1])


_library = torch.library.Library("lowtide", "FRAGMENT")
for _stock, _kernel, _blank in (
    (aten.convolution.default, _convolution, lambda image, *rest: _like(aten.convolution(image, *rest), image)),
    (aten.convolution_backward.default, _backward, _blank_backward),
):
    _name = _library.define(str(_stock._schema).replace("aten::", "direct_", 1))
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"lowtide::{_name}", _blank, lib=_library)

DIRECT = {
    aten.convolution.default: torch.ops.lowtide.direct_convolution.default,
    aten.convolution_backward.default: torch.ops.lowtide.direct_convolution_backward.default,
}
