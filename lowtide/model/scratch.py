"""Memory that an ATen kernel takes while it runs, beyond its results."""

from __future__ import annotations

import torch

from lowtide.graph.intrinsics import ADD_PRODUCT, Replay
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import CASTS, factors, is_low_precision, is_pointwise, is_product, is_reduction
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.model.devices import is_cpu
from lowtide.model.workspaces import attention_bytes, convolution_bytes, is_channels_last, is_contiguous

_NEED_CONTIGUOUS = ("softmax", "layer_norm", "embedding_dense_backward", "group_norm")
# These go through a tensor of their first operand's size.
_WITH_A_TEMPORARY = {"native_batch_norm_backward", "native_dropout", "logsumexp"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def scratch_bytes(op: Op, sizes: Sizes) -> int:
    if isinstance(op.target, Replay):  # the draw's own, and the generator's present state
        state, *args = op.args
        return state.nbytes(sizes) + scratch_bytes(op.but(target=op.target.draw, args=tuple(args)), sizes)
    tensors = [value for value in op.operands if value.dtype]
    if not tensors or not op.values or not op.result.dtype:
        return 0
    on_cpu = is_cpu(op.result.device)
    if op.target is ADD_PRODUCT and on_cpu:
        return sum(_as(value, op.result.dtype, sizes) for value in factors(op))
    if is_product(op):
        return sum(_packed(value, sizes) for value in factors(op))
    if op.name == "_safe_softmax":  # a mask of the infinite scores
        return evaluate(op.result.numel, sizes) + (not is_contiguous(op.args[0])) * op.args[0].nbytes(sizes)
    if any(word in op.name for word in _NEED_CONTIGUOUS):
        return sum(value.nbytes(sizes) for value in tensors if not is_contiguous(value))
    if not on_cpu:
        return 0
    if op.name in ("convolution", "convolution_backward"):
        return convolution_bytes(op, sizes)
    if op.name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        return attention_bytes(op, sizes)
    if "pool" in op.name or "upsample" in op.name:
        return sum(value.nbytes(sizes) for value in tensors if not (is_contiguous(value) or is_channels_last(value)))
    if op.name in _WITH_A_TEMPORARY:
        return op.args[0].nbytes(sizes) + _widened(op.args[0], sizes) * (not op.args[0].is_dense(sizes))
    if op.name == "mean" and is_low_precision(op.result):
        return _widened(op.args[0], sizes)
    # A CPU's kernels convert their operands first, where a GPU's convert as they read.
    if is_reduction(op) and op.name in ("sum", "mean", "prod"):
        return _as(op.args[0], op.result.dtype, sizes)
    if (op.traits.pointwise or is_pointwise(op)) and op.target not in CASTS and op.name not in ("copy", "copy_"):
        converted = [x for x in tensors if not (x.dtype is torch.bool and op.name.startswith(("where", "masked_fill")))]
        if op.result.dtype is not torch.bool and not op.name.endswith("_like"):
            return sum(_as(value, op.result.dtype, sizes) for value in converted)
        if op.name in _COMPARISONS and len(tensors) == 2 and tensors[0].dtype and tensors[1].dtype:
            return sum(_as(value, torch.promote_types(tensors[0].dtype, tensors[1].dtype), sizes) for value in tensors)
    return 0


def _as(value: Value, dtype: torch.dtype, sizes: Sizes) -> int:
    return 0 if value.dtype == dtype else evaluate(value.numel, sizes) * dtype.itemsize


def _packed(matrix: Value, sizes: Sizes) -> int:
    """BLAS takes a matrix by rows or by columns, and anything else is copied: one matrix at a time on a CPU."""
    (rows, columns), (down, across) = concrete(matrix.shape[-2:], sizes), concrete(matrix.stride[-2:], sizes)
    if (across == 1 and (down >= columns or rows == 1)) or (down == 1 and (across >= rows or columns == 1)):
        return 0
    assert matrix.dtype
    return rows * columns * matrix.dtype.itemsize if is_cpu(matrix.device) else matrix.nbytes(sizes)


def _widened(value: Value, sizes: Sizes) -> int:
    return _as(value, torch.float32, sizes) if is_low_precision(value) else 0
