"""The gradients that all parts add into."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import ADD_PRODUCT, fence
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import CASTS, PRODUCTS, RESHAPES, is_low_precision, is_plain_add
from lowtide.graph.layers.ports import Pick
from lowtide.graph.simplify import escaping, without_dead_code, writes_for_the_caller
from lowtide.graph.sizes import dense_strides
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.target.devices import target_of
from lowtide.target.segments import is_generated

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
        total = builder.emit(aten.permute.default, total, inverse, result=_permuted(total, inverse))
    builder.emit(aten.add_.Tensor, total, term, result=total.like(origin=term.origin))


def _permuted(value: Value, order: Sequence[int]) -> Value:
    return value.like(shape=tuple(value.shape[dim] for dim in order), stride=tuple(value.stride[dim] for dim in order))


def add_exactly(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    yield Proposal(with_exact_additions(candidate.graph, context.options.executor), [])


def with_exact_additions(body: Graph, executor: str) -> Graph:
    """The last step for a body. A 16-bit term is added before it is rounded, since the parts' terms may cancel."""
    additions = [op for op in body.ops if _is_addition(op) and writes_for_the_caller(body, op)]
    body = without_dead_code(body.replacing({op: _exact(body, op) for op in additions}))
    return body if executor == "aten" else _with_small_additions_together(_with_additions_fused(body))


def _is_addition(op: Op) -> bool:
    return op.target is aten.add_.Tensor


def _exact(body: Graph, addition: Op) -> list[Op]:
    total, term = addition.args
    maker = body.producer.get(term) if is_low_precision(term) else None
    if maker and maker.target in PRODUCTS:
        return [addition.but(target=ADD_PRODUCT, args=(total, *maker.args))]
    if maker and maker.target in CASTS and maker.args[0].dtype is torch.float32:
        return [addition.but(args=(total, maker.args[0]))]
    if maker and maker.name == "sum":
        wider = maker.with_arguments(dtype=total.dtype).but(results=(term.like(dtype=total.dtype),))
        return [wider, addition.but(args=(total, wider.result))]
    return [addition]


def _with_additions_fused(body: Graph) -> Graph:
    """Generated code takes a sum and a copy. It may write a tensor only once, so a fence precedes a second write."""
    picked = {value for op in body.ops if isinstance(op.target, Pick) for value in op.operands}
    mixed = {body.root(value) for op in body.ops if not _is_addition(op) for value in op.writes}
    latest = {value: value for value in body.inputs if value not in picked and value not in mixed}
    ops, written = list[Op](), set[Value]()
    for op in body.ops:
        if not _is_addition(op) or (total := body.root(op.result)) not in latest:
            ops.append(op)
            written = written if op.is_view or is_generated(op) else set()
            continue
        if total in written:
            ops, written = [*ops, fence()], set()
        target, term = op.args
        if target is not total:  # the term is permuted instead
            order = [body.producer[target].args[1].index(dim) for dim in range(total.rank)]
            ops.append(call(aten.permute.default, term, order, result=_permuted(term, order)))
            term = ops[-1].result
        added = call(aten.add.Tensor, latest[total], term, result=total.like(origin=op.origin))
        ops += [added, call(aten.copy_.default, latest[total], added.result, result=added.result.like())]
        latest[total] = ops[-1].result
        written.add(total)
    return without_dead_code(body.but(ops=ops))


def _with_small_additions_together(body: Graph) -> Graph:
    """Each would end a segment, so those of biases and norms wait for an op that ends one anyway."""
    ops, waiting = list[Op](), list[Op]()
    for op in body.ops:
        if _is_addition(op) and op.result.is_vector and not body.users[op.result]:
            waiting.append(op)
            continue
        if not op.is_view and not is_generated(op):
            ops, waiting = ops + waiting, []
        ops.append(op)
    return body.but(ops=ops + waiting)
