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
_SLAB = 4096  # positions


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


def _backward(gradient: Tensor, image: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    *geometry, (for_image, for_weight, for_bias) = settings
    if not is_unfolded(image.shape, weight.shape, geometry[-1]):
        return _as_declared(
            aten.convolution_backward(gradient, image, weight, bias_sizes, *settings), image, settings[-1]
        )
    found = (
        _by_onednn(gradient, image, weight, geometry, 0) if for_image else None,
        _weight_gradient(gradient, image, weight, *geometry) if for_weight else None,
        gradient.sum((0, 2, 3, 4)) if for_bias else None,
    )
    return _as_declared(found, image, settings[-1])


def _by_onednn(gradient: Tensor, image: Tensor, weight: Tensor, geometry: Sequence[Any], wanted: int) -> Tensor:
    mask = [at == wanted for at in range(3)]
    gradients = aten.convolution_backward(gradient.to_mkldnn(), image.to_mkldnn(), weight, None, *geometry, mask)
    return gradients[wanted].to_dense()


def _weight_gradient(gradient: Tensor, image: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """In slabs along the depth. oneDNN adds all positions one after another, which rounds more than torch's matmul."""
    stride, padding, dilation, is_transposed, more, groups = geometry
    small, large = (image, gradient) if is_transposed else (gradient, image)
    depth, span = max(1, _SLAB // math.prod(small.shape[3:])), (weight.size(2) - 1) * dilation[0] + 1
    unpadded = stride, [0, *padding[1:]], dilation, is_transposed, [0, *more[1:]], groups
    total = torch.zeros_like(weight, dtype=torch.float64)
    padded = aten.constant_pad_nd(large, [0, 0, 0, 0, padding[0], padding[0]]) if padding[0] else large
    for at, slab in enumerate(small.split(depth, 2)):
        read = padded.narrow(2, at * depth * stride[0], (slab.size(2) - 1) * stride[0] + span)
        of_gradient, of_image = (read, slab) if is_transposed else (slab, read)
        total += _by_onednn(of_gradient, of_image, weight, unpadded, 1)
    return total.to(weight.dtype)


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
