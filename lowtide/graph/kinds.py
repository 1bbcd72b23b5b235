"""Families of ATen ops that several passes and the models ask about."""

from __future__ import annotations

from functools import cache

import torch

from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import ADD_PRODUCT, EVICT, Constant, OnDemand
from lowtide.graph.ir import Graph, Op, Value

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
CASTS = {aten._to_copy.default, prims.convert_element_type.default}
PRODUCTS = {aten.mm.default, aten.bmm.default}
PRODUCTS_WITH_BIAS = {aten.addmm.default, aten.baddbmm.default}
_PRODUCTS_IN_PLACE = {aten.addmm_.default, aten.baddbmm_.default, ADD_PRODUCT}

_UNTAGGED_POINTWISE = {
    "_to_copy", "convert_element_type", "clone", "copy", "fill", "fma", "masked_fill", "where", "lift_fresh_copy",
    "full_like", "zeros_like", "ones_like", "gelu", "gelu_backward", "silu_backward", "elu_backward", "mish_backward",
    "hardtanh_backward", "hardswish", "hardswish_backward", "hardsigmoid_backward", "leaky_relu", "leaky_relu_backward",
    "softplus_backward", "threshold_backward", "native_dropout_backward", "floor_divide", "rsub",
}  # fmt: skip
FACTORIES = {"full", "zeros", "ones", "scalar_tensor", "iota", "arange", "new_zeros", "new_ones", "new_full"}
# Each element of the result is read from one place that an index or an offset gives.
_GATHERS = {
    "gather", "index", "_unsafe_index", "index_select", "embedding", "slice_scatter", "select_scatter",
    "constant_pad_nd", "repeat", "flip", "rev", "_unsafe_masked_index", "_low_memory_max_pool_offsets_to_indices",
}  # fmt: skip
_REDUCTIONS = {
    "sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "var", "var_mean",
    "logsumexp", "linalg_vector_norm", "prepare_softmax_online",
}  # fmt: skip


@remembered
def allocates(op: Op) -> bool:
    """Whether its results are new memory."""
    return not op.traits.aliases_first and not isinstance(op.target, (Constant, OnDemand)) and op.target is not EVICT


@remembered
def is_pointwise(op: Op) -> bool:
    return (op.traits.pointwise or op.name in _UNTAGGED_POINTWISE) and not op.is_ordered and not op.writes


def is_reduction(op: Op) -> bool:
    return op.name in _REDUCTIONS and not op.traits.pointwise


@remembered
def is_inlinable(op: Op) -> bool:
    """Whether a generated kernel can compute its elements where they are read, with no buffer."""
    return is_pointwise(op) or op.name in FACTORIES or op.name in _GATHERS


@remembered
def is_product(op: Op) -> bool:
    return op.target in PRODUCTS or op.target in PRODUCTS_WITH_BIAS or op.target in _PRODUCTS_IN_PLACE


def factors(op: Op) -> tuple[Value, Value]:
    """The two matrices that a product multiplies."""
    left, right = op.args[:2] if op.target in PRODUCTS else op.args[1:3]
    return left, right


@remembered
def is_heavy(op: Op) -> bool:
    """Whether its time goes by its arithmetic and not by the bytes that it moves."""
    return _sounds_heavy(op.name) or is_product(op)


@cache
def _sounds_heavy(name: str) -> bool:
    return any(word in name for word in ("convolution", "attention", "rnn", "_mm"))


def compares_bits(op: Op) -> bool:
    """`x == x.max()`, as in a maximum's backward. An `x` computed again, on other rows, may round otherwise."""
    return (
        op.name in ("eq", "ne") and len(op.args) == 2 and all(isinstance(x, Value) and x.is_floating for x in op.args)
    )


def is_plain_add(op: Op) -> bool:
    """`a + b` on two tensors of the result's own shape and type."""
    if op.target is not aten.add.Tensor or op.named["alpha"] != 1:
        return False
    return all(isinstance(x, Value) and (x.shape, x.dtype) == (op.result.shape, op.result.dtype) for x in op.args)


def is_fetch(op: Op) -> bool:
    return str(op.target) == "lowtide.fetch.default"


def is_eviction(op: Op) -> bool:
    return str(op.target) == "lowtide.evict.default"


def is_zeros(graph: Graph, value: object) -> bool:
    """Whether `value` is zero everywhere by construction."""
    if not isinstance(value, Value):
        return isinstance(value, (int, float)) and value == 0
    op = graph.producer.get(graph.base(value))
    if op is None or graph.root(value) in graph.written:
        return False
    if op.name in ("full", "full_like", "new_full"):
        return is_zeros(graph, op.named["fill_value"])
    if op.name == "scalar_tensor" or op.target in CASTS or op.target is aten.clone.default:
        return is_zeros(graph, op.args[0])
    return op.name in ("zeros", "zeros_like", "new_zeros")


def is_low_precision(value: Value) -> bool:
    return value.dtype in (torch.float16, torch.bfloat16)


def reduced_dims(op: Op) -> tuple[int, ...]:
    """The dimensions of its first operand that an op with a `dim` argument works along. None, or none, is all."""
    dims, rank = op.named.get("dim", op.named.get("dims")), op.args[0].rank
    if isinstance(dims, int):
        dims = [dims]
    return tuple(sorted(dim % rank for dim in dims)) if dims and rank else tuple(range(rank))
