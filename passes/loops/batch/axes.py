"""Where the batch lies in a tensor, and how an op passes it on."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch

from lowtide.compat.schemas import OpOverload
from lowtide.graph import kinds
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_zeros
from lowtide.graph.ops import info
from lowtide.graph.ops.arguments import tensor_arguments
from lowtide.graph.ops.record import Combiner, Labels, Signature
from lowtide.graph.sizes import Size, Sizes, dense_strides, evaluate, normal, product, quotient, same_size

aten = torch.ops.aten


@dataclass(frozen=True)
class Axis:
    """Dimension `dim` is `outer` x the batch x `inner`, as when a `Linear` merges the batch with the tokens."""

    dim: int
    outer: Size = 1
    inner: Size = 1


class Unsplit(enum.Enum):
    """A result without the batch."""

    SUMMED = enum.auto()  # each part gives a term of it
    PRIVATE = enum.auto()  # a kernel's note to its own backward, which must be in the same loop


@dataclass(frozen=True)
class Placement:
    """`operands` has an axis for each entry of `tensor_arguments`, or None if it is read whole."""

    operands: tuple[Axis | None, ...]
    results: tuple[Axis | Unsplit, ...]


def place(graph: Graph, op: Op, value: Value, axis: Axis, extent: Size) -> Placement | None:
    """How `op` runs on a part, if at all, given that its tensor `value` has a batch of `extent` at `axis`."""
    if not isinstance(op.target, OpOverload) or op.is_ordered or op.writes or not all(x.dtype for x in op.operands):
        return None
    if is_reshape(graph, op):
        other = _regrouped(value, axis, op.args[0] if value is op.result else op.result, extent)
        if other is None:
            return None
        return Placement((other,), (axis,)) if value is op.result else Placement((axis,), (other,))
    rule = info(op).split
    placement = _by_signature(op, rule(op), value, axis) if rule else None
    if placement is None and (rule := info(op).split_into_zeros) and is_zeros(graph, op.args[0]):
        return _by_signature(op, rule(op), value, axis)
    return placement


def is_reshape(graph: Graph, op: Op) -> bool:
    if op.target is not aten.as_strided.default:
        return kinds.is_reshape(op)
    source = op.args[0]
    maker = graph.producer.get(source)
    covers_it = maker and not maker.is_view and not op.named["storage_offset"] and source.numel == op.result.numel
    return bool(covers_it) and all(x.has_strides(dense_strides(x.shape)) for x in (source, op.result))


def with_samples(value: Value, axis: Axis, extent: Size, samples: Size, sizes: Sizes) -> Value:
    """A value like `value` for a batch of `samples`. The strides that step over the whole batch shrink with it."""
    shape = list(value.shape)
    shape[axis.dim] = product((axis.outer, samples, axis.inner))
    span = evaluate(value.stride[axis.dim], sizes) * evaluate(axis.inner, sizes) * evaluate(extent, sizes)

    def shrunk(stride: Size) -> Size:
        each = quotient(stride, extent) if 0 < span <= evaluate(stride, sizes) else None
        return stride if each is None else normal(each * samples)

    return value.like(shape=tuple(shape), stride=tuple(map(shrunk, value.stride)))


def unmerged(value: Value, axis: Axis, samples: Size) -> tuple[Value, int]:
    """The type of `value` viewed with the batch as a dimension of its own, and that dimension."""
    dim, step = axis.dim, value.stride[axis.dim]
    outer = [(axis.outer, product((step, axis.inner, samples)))] * (axis.outer != 1)
    middle = [*outer, (samples, product((step, axis.inner))), *[(axis.inner, step)] * (axis.inner != 1)]
    shape, stride = (
        (*whole[:dim], *(each[which] for each in middle), *whole[dim + 1 :])
        for which, whole in enumerate((value.shape, value.stride))
    )
    return value.like(shape=shape, stride=stride), dim + len(outer)


def _regrouped(value: Value, axis: Axis, other: Value, extent: Size) -> Axis | None:
    """The batch's place in a reshape of `value`, if one dimension has all of it."""
    before = product((*value.shape[: axis.dim], axis.outer))
    for dim, size in enumerate(other.shape):
        if (outer := quotient(before, product(other.shape[:dim]))) is None:
            return None
        if (inner := quotient(size, product((outer, extent)))) is not None:
            return Axis(dim, outer, inner)
    return None


def _by_signature(op: Op, signature: Signature | None, value: Value, axis: Axis) -> Placement | None:
    if signature is None:
        return None
    tensors, labels = [*tensor_arguments(op), *op.values], [*signature.operands, *signature.results]
    label, size = labels[tensors.index(value)][axis.dim], value.shape[axis.dim]
    if label is None:
        return None
    found: list[Axis | None] = []
    for tensor, own in zip(tensors, labels, strict=True):
        dim = _dim_of(tensor, own, label)
        if dim is not None and not same_size(tensor.shape[dim], size):
            return None
        found.append(None if dim is None else Axis(dim, axis.outer, axis.inner))
    operands, results = found[: len(signature.operands)], found[len(signature.operands) :]
    if None in results and signature.combiner is not Combiner.SUM and not signature.private_results:
        return None
    unsplit = Unsplit.PRIVATE if signature.private_results else Unsplit.SUMMED
    return Placement(tuple(operands), tuple(each or unsplit for each in results))


def _dim_of(tensor: Value, labels: Labels, label: object) -> int | None:
    """None also where the tensor is broadcast."""
    return next((dim for dim, each in enumerate(labels) if each == label and tensor.shape[dim] != 1), None)
