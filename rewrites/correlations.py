"""A convolution whose kernel is as large as its image is a weight's gradient, and is computed as one.

weight_gradient:  conv(x.T, g.T).T  =  convolution_backward(g, x).weight        where .T swaps samples and channels

Autograd writes the left side for a second derivative. It hides the samples from the sharder, and its kernel repacks
both tensors with the samples padded to a vector's width.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op
from lowtide.proposals import Context
from lowtide.rewrites.sites import Replacement, register_rewrite

aten = torch.ops.aten


@register_rewrite
def weight_gradient(graph: Graph, op: Op, context: Context) -> Replacement | None:
    if op.target is not aten.convolution.default or not _is_weight_gradient(op):
        return None
    stride, padding, dilation = (op.named[name] for name in ("stride", "padding", "dilation"))

    def gradient(image: Tensor, kernel: Tensor, shape: list[int]) -> Tensor:
        weight = image.new_empty([shape[1], shape[0], *shape[2:]])  # only its shape is read
        settings = dilation, padding, stride, False, [0] * len(shape[2:]), 1, [False, True, False]
        made = aten.convolution_backward(kernel.transpose(0, 1), image.transpose(0, 1), weight, None, *settings)
        return made[1].transpose(0, 1)

    builder = context.builder(op.origin)
    builder.define(op.result, builder.trace(gradient, *op.args[:2], list(op.result.shape)))
    return Replacement(builder.ops, f"{op.result.describe(graph.sizes)} is computed as a weight's gradient")


def _is_weight_gradient(op: Op) -> bool:
    """Whether a convolution of the image with a weight of the result's size would give the kernel's size."""
    named, rank = op.named, op.result.rank - 2
    settings = [named[name] for name in ("stride", "padding", "dilation")]
    if named["bias"] or named["transposed"] or named["groups"] != 1 or any(len(each) != rank for each in settings):
        return False
    sizes = (value.shape[2:] for value in (named["input"], named["weight"], op.result))
    return all(
        all(type(each) is int for each in (image, kernel, result))
        and kernel > result
        and kernel == (image + 2 * padding - stride * (result - 1) - 1) // dilation + 1
        for image, kernel, result, stride, padding, dilation in zip(*sizes, *settings, strict=True)
    )
