"""Forms of ATen ops that write their result into memory that they are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.schemas import OpOverload, in_place_variant, out_variant
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import CASTS, allocates, is_pointwise
from lowtide.graph.ops import info
from lowtide.graph.sizes import Sizes, dense_strides

aten = torch.ops.aten


def out_form(op: Op, sizes: Sizes) -> Callable[..., Tensor] | None:
    """A function of a tensor like `op`'s result, and then of `op`'s arguments."""
    if not isinstance(op.target, OpOverload) or op.unpacks or op.is_ordered or op.writes or not allocates(op):
        return None
    if not op.values or not op.result.dtype or not op.result.is_dense(sizes):
        return None
    result = op.result
    if op.target in CASTS or op.target is aten.clone.default:
        return lambda out, source, *_, **__: out.copy_(source)
    if op.target is aten.full.default:
        return lambda out, _, fill, **__: out.fill_(fill)
    is_direct = info(op).direct_out and result.has_strides(dense_strides(result.shape))
    if (is_pointwise(op) or is_direct) and (found := out_variant(op.target)):
        variant, name = found
        return lambda out, *args, **kwargs: variant(*args, **kwargs, **{name: out})
    if is_pointwise(op) and _is_like(op.args[0], result) and (in_place := in_place_variant(op.target)):
        return lambda out, first, *args, **kwargs: in_place(out.copy_(first), *args, **kwargs)
    return None


def _is_like(operand: Any, result: Value) -> bool:
    return isinstance(operand, Value) and (operand.shape, operand.dtype) == (result.shape, result.dtype)
