"""The results that all shards add into, and the type that each is accumulated in."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, PRODUCTS, RESHAPES, is_low_precision, is_plain_add, is_reduction
from lowtide.graph.ops import info
from lowtide.graph.simplify import escaping
from lowtide.graph.sizes import dense_strides
from lowtide.passes.loops.online import LOG_ADD_EXP
from lowtide.passes.loops.tiling import Combiner
from lowtide.target.devices import target_of

aten = torch.ops.aten

_COMBINE = {Combiner.MAX: aten.maximum.default, Combiner.MIN: aten.minimum.default, Combiner.LOG_SUM: LOG_ADD_EXP}
_FEW_ROWS = 4


def accumulator_type(graph: Graph, term: Value, rows: int | None = None) -> torch.dtype | None:
    """The type to sum `term` in, over shards of at most `rows`. Every shard adds a rounding, so it is often wider.

    A 16-bit term is summed in float32. Eager's float32 matmuls and convolutions sum block by block, and its scatters
    term by term, so there float32 is as accurate, unless the shards are tiny. Its reductions are closer than that, and
    so are the gradients of its biases and norms. Those take float64.
    """
    if is_low_precision(term):
        return torch.float32
    maker = graph.producer[term]
    if term.dtype is not torch.float32 or not target_of(term.device).has_float64 or info(maker).split_into_zeros:
        return term.dtype
    is_closer = is_reduction(maker) or (term.is_vector and maker.target not in PRODUCTS)
    return torch.float64 if is_closer or (rows or _FEW_ROWS) < _FEW_ROWS else term.dtype


@dataclass(eq=False)
class Total:
    """`value` combines `terms`, each permuted by its order. The loop's accumulator replaces the `absorbed` ops."""

    value: Value
    combiner: Combiner
    terms: dict[Value, tuple[int, ...]]
    absorbed: list[Op] = field(default_factory=list)

    def accumulator(self, graph: Graph, rows: int | None) -> Value:
        """`value` itself, unless a term needs a wider type."""
        value = self.value
        if self.combiner is not Combiner.SUM:
            return value
        types = [value.dtype, *(accumulator_type(graph, term, rows) for term in self.terms)]
        widest = max(filter(None, types), key=lambda dtype: dtype.itemsize)
        if widest == value.dtype:
            return value
        return value.like(dtype=widest, stride=dense_strides(value.shape, value.layout(graph.sizes)))

    def add(self, builder: Builder, accumulator: Value, term: Value, piece: Value) -> None:
        """Combine one shard's `piece` of `term` into the accumulator.

        Every addition names the accumulator itself, not the result of the one before, so that layers stay apart.
        """
        if self.combiner is not Combiner.SUM:
            combined = builder.emit(_COMBINE[self.combiner], accumulator, piece, result=accumulator.like())
            builder.emit(aten.copy_.default, accumulator, combined, result=accumulator.like())
            return
        inverse = [self.terms[term].index(dim) for dim in range(term.rank)]
        if inverse != sorted(inverse):
            turned = permuted(accumulator, inverse)
            accumulator = builder.emit(aten.permute.default, accumulator, inverse, result=turned)
        builder.emit(aten.add_.Tensor, accumulator, piece, result=accumulator.like(origin=piece.origin))


def total_of(value: Value, combiner: Combiner) -> Total:
    return Total(value, combiner, {value: tuple(range(value.rank))})


def merged_totals(graph: Graph, apart: Sequence[Total], in_loops: Collection[Op]) -> list[Total]:
    """The uses of a tied weight share one accumulator, and under autocast that is the float32 gradient itself."""
    totals = {total.value: total for total in apart if total.combiner is Combiner.SUM}
    visible, pending = set(escaping(graph)), list(totals)
    while pending:
        value = pending.pop()
        op = graph.users[value][0] if value in totals and graph.users[value] else None
        if op is None or not all(x in totals and graph.users[x] == [op] and x not in visible for x in op.operands):
            continue
        if (order := _order_through(op)) is not None and not _is_made_again(graph, op, in_loops):
            merged = [totals.pop(operand) for operand in op.operands]
            terms = {term: tuple(old[dim] for dim in order) for each in merged for term, old in each.terms.items()}
            absorbed = (x for each in merged for x in each.absorbed)
            totals[op.result] = Total(op.result, Combiner.SUM, terms, [*absorbed, op])
            pending.append(op.result)
    return [*totals.values(), *(total for total in apart if total.combiner is not Combiner.SUM)]


def _is_made_again(graph: Graph, op: Op, in_loops: Collection[Op]) -> bool:
    """A later loop takes a view again from its source, which must then still exist."""
    users = (user for value in op.values for user in graph.users[value])
    return op.is_view and any(user in in_loops or _is_made_again(graph, user, in_loops) for user in users)


def _order_through(op: Op) -> Sequence[int] | None:
    """How `op` permutes a sum, if it does no more than permute it, widen it, or add another."""
    if len(op.values) != 1 or not op.result.is_floating:
        return None
    source, result = op.operands[0], op.result
    if op.target is aten.permute.default:
        return [dim % result.rank for dim in op.args[1]]
    if op.target is aten.t.default:
        return range(result.rank)[::-1]
    widens = (
        op.target in CASTS
        and is_low_precision(source)
        and (result.dtype, result.device) == (torch.float32, source.device)
    )
    is_same = op.target in RESHAPES and source.shape == result.shape
    return range(result.rank) if widens or is_same or (is_plain_add(op) and len(op.operands) == 2) else None


def permuted(value: Value, order: Sequence[int]) -> Value:
    return value.like(shape=tuple(value.shape[dim] for dim in order), stride=tuple(value.stride[dim] for dim in order))
