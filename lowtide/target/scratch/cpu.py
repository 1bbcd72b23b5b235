"""The scratch of a CPU's kernels. tests/test_scratch.py measures it."""

from __future__ import annotations

import math

import torch

from lowtide.graph.intrinsics import ADD_PRODUCT
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import CASTS, factors, is_low_precision, is_product, is_reduction
from lowtide.graph.ops import Kind, Scratch, info
from lowtide.graph.sizes import Sizes, concrete
from lowtide.target.scratch.copies import contiguous_copies, converted, needs, suits_blas
from lowtide.target.scratch.cpu_libraries import attention_bytes, convolution_bytes

_MASKED = {"where", "masked_fill", "masked_fill_"}
_READ_ONLY_A_SHAPE = {"full_like", "zeros_like", "ones_like"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def scratch_bytes(op: Op, sizes: Sizes) -> int:
    if op.target is ADD_PRODUCT:
        return sum(converted(value, op.result.dtype, sizes) for value in factors(op))
    if is_product(op):
        return sum(_one_matrix(value, sizes) for value in factors(op) if not suits_blas(value, sizes))
    if op.name == "index_select" and op.args[1] == 1 and not op.args[0].is_dense(sizes):
        return op.args[0].nbytes(sizes)
    if needs(op, Scratch.CONVOLUTION):
        return convolution_bytes(op, sizes)
    if needs(op, Scratch.CPU_ATTENTION):
        return attention_bytes(op, sizes)
    if needs(op, Scratch.CPU_TEMPORARY):
        return op.args[0].nbytes(sizes) + _widened(op.args[0], sizes) * (not op.args[0].is_dense(sizes))
    return contiguous_copies(op, sizes) or _conversions(op, sizes)


def _conversions(op: Op, sizes: Sizes) -> int:
    """The bytes of operands converted to another type. A CPU's kernels copy them first; most of a GPU's do not."""
    tensors = [value for value in op.operands if value.dtype]
    if op.name == "mean" and is_low_precision(op.result):
        return _widened(op.args[0], sizes)
    if is_reduction(op) and op.name in ("sum", "mean", "prod"):
        return converted(op.args[0], op.result.dtype, sizes)
    if info(op).kind is Kind.POINTWISE and op.target not in CASTS and op.name not in ("copy", "copy_"):
        numbers = [x for x in tensors if not (x.dtype is torch.bool and op.name in _MASKED)]
        if op.result.dtype is not torch.bool and op.name not in _READ_ONLY_A_SHAPE:
            return sum(converted(value, op.result.dtype, sizes) for value in numbers)
        if op.name in _COMPARISONS and len(tensors) == 2 and tensors[0].dtype and tensors[1].dtype:
            common = torch.promote_types(tensors[0].dtype, tensors[1].dtype)
            return sum(converted(value, common, sizes) for value in tensors)
    return 0


def _one_matrix(batch: Value, sizes: Sizes) -> int:
    assert batch.dtype
    return math.prod(concrete(batch.shape[-2:], sizes)) * batch.dtype.itemsize


def _widened(value: Value, sizes: Sizes) -> int:
    return converted(value, torch.float32, sizes) if is_low_precision(value) else 0
