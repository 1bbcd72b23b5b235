"""The copies that kernels make of their operands, to get the type or the layout that they need."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.ops import Scratch, info
from lowtide.graph.sizes import Sizes, concrete, dense_strides, evaluate


def needs(op: Op, reason: Scratch) -> bool:
    return isinstance(reasons := info(op).scratch, Scratch) and reason in reasons


def contiguous_copies(op: Op, sizes: Sizes) -> int:
    """The bytes that `op` copies to make its operands contiguous, on any device."""
    if needs(op, Scratch.CONTIGUOUS_OPERANDS):
        masks = evaluate(op.result.numel, sizes) if needs(op, Scratch.MASK) else 0  # of the infinite scores
        return masks + unless_contiguous(op.operands, sizes)
    if needs(op, Scratch.CONTIGUOUS_IMAGES):
        return unless_contiguous((value for value in op.operands if not is_channels_last(value)), sizes)
    return 0


def convolution_copies(op: Op, sizes: Sizes) -> int:
    """The bytes that a convolution copies to give all its operands the same layout."""
    if has_channels_last(op):
        return sum(value.nbytes(sizes) for value in op.operands if not is_channels_last(value))
    return unless_contiguous(op.operands, sizes)


def has_channels_last(convolution: Op) -> bool:
    return is_channels_last(convolution.named["input"]) or is_channels_last(convolution.named["weight"])


def unless_contiguous(values: Iterable[Value], sizes: Sizes) -> int:
    return sum(value.nbytes(sizes) for value in values if not is_contiguous(value))


def unless_heads_are_inner(value: Value, sizes: Sizes) -> int:
    """Attention copies a [batch, head, token, width] tensor unless its tokens lie outside its heads in memory."""
    return 0 if value.has_strides(dense_strides(value.shape, (0, 2, 1, 3))) else value.nbytes(sizes)


def converted(value: Value, dtype: torch.dtype | None, sizes: Sizes) -> int:
    return 0 if dtype is None or dtype == value.dtype else evaluate(value.numel, sizes) * dtype.itemsize


def suits_blas(matrix: Value, sizes: Sizes) -> bool:
    """BLAS takes a matrix by rows or by columns. Anything else is copied."""
    (rows, columns), (down, across) = concrete(matrix.shape[-2:], sizes), concrete(matrix.stride[-2:], sizes)
    return (across == 1 and (down >= columns or rows == 1)) or (down == 1 and (across >= rows or columns == 1))


def is_contiguous(value: Value) -> bool:
    return value.has_strides(dense_strides(value.shape))


def is_channels_last(value: Value) -> bool:
    order = (0, *range(2, value.rank), 1)
    return value.rank > 3 and value.has_strides(dense_strides(value.shape, order)) and not is_contiguous(value)
