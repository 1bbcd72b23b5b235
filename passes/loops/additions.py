"""Lowers the plain `add_` with which a body adds a term into an accumulator."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from lowtide.graph.intrinsics import ADD_PRODUCT, fence
from lowtide.graph.ir import Graph, Intrinsic, Op, Value, call
from lowtide.graph.kinds import CASTS, PRODUCTS, is_heavy, is_low_precision, is_widening
from lowtide.graph.layers.ports import Pick
from lowtide.graph.layers.runs import runs_of
from lowtide.graph.simplify import without_dead_code, writes_for_the_caller
from lowtide.graph.sizes import dense_strides
from lowtide.passes.loops.sums import permuted
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.target.segments import is_generated

aten = torch.ops.aten

_ADDING_PRODUCTS = {aten.mm.default: aten.addmm_.default, aten.bmm.default: aten.baddbmm_.default}
_ADDING_SCATTERS = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten._unsafe_index_put.default: aten.index_put_.default,
    aten.scatter_add.default: aten.scatter_add_.default,
}
ADDS_PRODUCTS = (*_ADDING_PRODUCTS.values(), ADD_PRODUCT)


def add_exactly(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    yield Proposal(with_exact_additions(candidate.graph, context.options.executor), [])


def with_exact_additions(body: Graph, executor: str) -> Graph:
    """For a body of layers, which has many terms. Only those that would be rounded to 16 bits are added directly."""
    body = _lowered(body, _before_rounding)
    if executor == "aten":
        return body
    body = _with_products_delayed(_with_additions_fused(body))
    return _with_casts_repeated(_with_small_additions_together(body))


def with_direct_additions(body: Graph) -> Graph:
    """For a body around wide tensors, where a term may be larger than all else. None is made that need not be."""
    return _with_products_delayed(_with_additions_fused(_lowered(body, _directly)), copies_last=True)


def _lowered(body: Graph, lower: Callable[[Graph, Op], list[Op]]) -> Graph:
    additions = [op for op in body.ops if _is_addition(op) and writes_for_the_caller(body, op)]
    return without_dead_code(body.replacing({op: lower(body, op) for op in additions}))


def _is_addition(op: Op) -> bool:
    return op.target is aten.add_.Tensor


def _before_rounding(body: Graph, addition: Op) -> list[Op]:
    """A 16-bit term is added before it is rounded, since the shards' terms may cancel."""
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


def _directly(body: Graph, addition: Op) -> list[Op]:
    total, term = addition.args
    maker = body.producer.get(term)
    if maker and maker.target in _ADDING_PRODUCTS and total.dtype == term.dtype:
        return [addition.but(target=_ADDING_PRODUCTS[maker.target], args=(total, *maker.args))]
    if maker and maker.target in _ADDING_PRODUCTS:
        return [addition.but(target=ADD_PRODUCT, args=(total, *maker.args))]
    if maker and maker.target in _ADDING_SCATTERS:
        return _scattering_into(total, maker)
    return _before_rounding(body, addition)


def _scattering_into(total: Value, scatter: Op) -> list[Op]:
    """The shard's terms go straight into the accumulator, in eager's order, and not first into zeros of its size."""
    terms = next(value for value in reversed(scatter.operands) if value.dtype == scatter.result.dtype)
    ops = []
    if terms.dtype != total.dtype:
        wider = terms.like(dtype=total.dtype, stride=dense_strides(terms.shape))
        layout = torch.contiguous_format
        ops.append(call(aten._to_copy.default, terms, dtype=total.dtype, memory_format=layout, result=wider))
        scatter = scatter.reading({terms: wider})
    args = total, *scatter.args[1:]
    return [*ops, scatter.but(target=_ADDING_SCATTERS[scatter.target], args=args, results=(total.like(),))]


def _with_products_delayed(body: Graph, *, copies_last: bool = False) -> Graph:
    """An accumulating matmul ends a segment. To keep segments long, it waits until the next wide result is made."""
    if not any(op.target in ADDS_PRODUCTS for op in body.ops):
        return body
    products = {op.result for op in body.ops if op.target in PRODUCTS and copies_last}
    ops, waiting, last = list[Op](), list[Op](), list[Op]()
    for op in body.ops:
        if op.target in ADDS_PRODUCTS and writes_for_the_caller(body, op) and not body.users[op.result]:
            waiting.append(op)
        elif op.target is aten.copy_.default and op.args[1] in products:
            # The copy fuses with nothing anyway. After the accumulating matmuls, it may overwrite their operand.
            last.append(op)
        else:
            if waiting and _ends_the_wait(body, op, waiting):
                ops, waiting = ops + waiting, []
            ops.append(op)
    return body.but(ops=ops + waiting + last)


def _ends_the_wait(body: Graph, op: Op, waiting: list[Op]) -> bool:
    if is_heavy(op) and body.nbytes(op.result) >= max(body.nbytes(x) for each in waiting for x in each.args[1:]):
        return True
    touched = {body.root(value) for each in waiting for value in each.operands}
    return isinstance(op.target, Intrinsic) or not touched.isdisjoint(map(body.root, op.writes))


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
            ops.append(call(aten.permute.default, term, order, result=permuted(term, order)))
            term = ops[-1].result
        added = call(aten.add.Tensor, latest[total], term, result=total.like(origin=op.origin))
        ops += [added, call(aten.copy_.default, latest[total], added.result, result=added.result.like())]
        latest[total] = ops[-1].result
        written.add(total)
    return without_dead_code(body.but(ops=ops))


def _with_casts_repeated(body: Graph) -> Graph:
    """The additions cut a body into many segments. Each widens a value for itself, so the wider one is never stored."""
    stack_of, ops = runs_of(body).stack_of, list[Op]()
    fresh, stale, renamed = dict[Value, Op](), dict[Value, Op](), dict[Value, Value]()
    for op in body.ops:
        if is_generated(op) and not op.is_view:
            again = [stale[x] for x in op.operands if x in stale and x not in renamed]
            ops += [cast.copied(renamed) for cast in again if stack_of.get(cast) is stack_of.get(op)]
            ops.append(op.reading(renamed))
            if is_widening(op) and op.args[0] not in renamed and body.root(op.args[0]) not in body.written:
                fresh[op.result] = op
            continue
        ops.append(op)
        if not op.is_view:
            stale |= fresh
            fresh, renamed = {}, {}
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
