"""The gradients that all parts add into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, RESHAPES, is_low_precision, is_plain_add
from lowtide.graph.simplify import escaping
from lowtide.graph.sizes import dense_strides
from lowtide.target.devices import target_of

aten = torch.ops.aten


@dataclass(eq=False)
class Total:
    """`value` is the sum of `terms`, each permuted by its order. The loop's accumulator replaces the `absorbed` ops."""

    value: Value
    terms: dict[Value, tuple[int, ...]]
    absorbed: list[Op] = field(default_factory=list)

    def accumulator(self, graph: Graph) -> Value:
        """Eager's matmul sums block by block in float32, as the parts do. Its other sums are closer than that."""
        value = self.value
        widens = value.dtype is torch.float32 and value.is_vector and target_of(value.device).has_float64
        dtype = torch.float32 if is_low_precision(value) else torch.float64 if widens else value.dtype
        return value.like(dtype=dtype, stride=dense_strides(value.shape, value.layout(graph.sizes)))


def totals_of(graph: Graph, summed: Sequence[Value]) -> list[Total]:
    """The uses of a tied weight share one accumulator, and under autocast that is the float32 gradient itself."""
    totals = {value: Total(value, {value: tuple(range(value.rank))}) for value in summed}
    visible, pending = set(escaping(graph)), list(summed)
    while pending:
        value = pending.pop()
        op = graph.users[value][0] if value in totals and graph.users[value] else None
        if op is None or not all(x in totals and graph.users[x] == [op] and x not in visible for x in op.operands):
            continue
        if (order := _order_through(op)) is not None:
            merged = [totals.pop(operand) for operand in op.operands]
            terms = {term: tuple(old[dim] for dim in order) for each in merged for term, old in each.terms.items()}
            totals[op.result] = Total(op.result, terms, [*(x for each in merged for x in each.absorbed), op])
            pending.append(op.result)
    return list(totals.values())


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


def add_term(builder: Builder, total: Value, term: Value, order: Sequence[int]) -> None:
    """Add `term`, permuted by `order`, into `total`.

    Every addition names the accumulator itself, not the result of the one before, so that layers stay apart.
    """
    inverse = [list(order).index(dim) for dim in range(len(order))]
    if inverse != sorted(inverse):
        total = builder.emit(aten.permute.default, total, inverse, result=permuted(total, inverse))
    builder.emit(aten.add_.Tensor, total, term, result=total.like(origin=term.origin))


def permuted(value: Value, order: Sequence[int]) -> Value:
    return value.like(shape=tuple(value.shape[dim] for dim in order), stride=tuple(value.stride[dim] for dim in order))
