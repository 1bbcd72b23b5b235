"""Questions about an op that several passes and the models ask. Most answers come from the op table."""

from __future__ import annotations

import torch

from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import ADD_PRODUCT, Constant, OnDemand
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.ops import Kind, info
from lowtide.graph.ops.arguments import reduced_dims as reduced_dims
from lowtide.graph.transfers import OnHost

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
CASTS = {aten._to_copy.default, prims.convert_element_type.default}
PRODUCTS = {aten.mm.default, aten.bmm.default}
PRODUCTS_WITH_BIAS = {aten.addmm.default, aten.baddbmm.default}


@remembered
def allocates(op: Op) -> bool:
    """Whether its results are new memory on the device."""
    return not op.traits.aliases_first and not isinstance(op.target, (Constant, OnDemand, OnHost))


@remembered
def is_pointwise(op: Op) -> bool:
    return info(op).kind is Kind.POINTWISE and not op.is_ordered and not op.writes


def is_reduction(op: Op) -> bool:
    return info(op).kind is Kind.REDUCTION


def is_factory(op: Op) -> bool:
    return info(op).kind is Kind.FACTORY


@remembered
def is_inlinable(op: Op) -> bool:
    """Whether a generated kernel can compute its elements where they are read, with no buffer."""
    return is_pointwise(op) or info(op).kind in (Kind.FACTORY, Kind.GATHER)


@remembered
def is_product(op: Op) -> bool:
    return info(op).kind is Kind.PRODUCT and (op.target is ADD_PRODUCT or op.target is op.target.overloadpacket.default)


def factors(op: Op) -> tuple[Value, Value]:
    """The two matrices that a product multiplies."""
    left, right = op.args[:2] if op.target in PRODUCTS else op.args[1:3]
    return left, right


@remembered
def is_heavy(op: Op) -> bool:
    """Whether its time goes by its arithmetic and not by the bytes that it moves."""
    return info(op).kind in (Kind.PRODUCT, Kind.HEAVY)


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


def is_eviction(op: Op) -> bool:
    return str(op.target) == "lowtide.evict.default"


def is_reshape(op: Op) -> bool:
    return op.target in RESHAPES or op.name in ("squeeze", "unsqueeze")


def is_slice(op: Op) -> bool:
    return op.name in ("select", "slice", "split", "split_with_sizes", "unbind")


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


def is_widening(op: Op) -> bool:
    """Whether it casts to a type with more bytes."""
    if op.target not in CASTS or not op.result.dtype or op.result.device != op.args[0].device:
        return False
    return op.result.dtype.itemsize > op.args[0].dtype.itemsize
