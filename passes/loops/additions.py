"""Lowers the plain `add_` with which a body adds a term into an accumulator."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from lowtide.graph.intrinsics import ADD_PRODUCT, fence
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import CASTS, PRODUCTS, is_low_precision
from lowtide.graph.layers.ports import Pick
from lowtide.graph.simplify import without_dead_code, writes_for_the_caller
from lowtide.passes.loops.sums import permuted
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.target.segments import is_generated

aten = torch.ops.aten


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
            ops.append(call(aten.permute.default, term, order, result=permuted(term, order)))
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
