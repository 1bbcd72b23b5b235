"""Replaces a batch's ops by their loops."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import PART, ROWS, Loop, LoopResult
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides
from lowtide.passes.loops.additions import with_exact_additions
from lowtide.passes.loops.batch.axes import Axis, Unsplit, unmerged
from lowtide.passes.loops.batch.body import Body
from lowtide.passes.loops.batch.region import Batch
from lowtide.passes.loops.region import Phase, with_loops_in_place
from lowtide.passes.loops.sums import Total, add_term, totals_of
from lowtide.proposals import Context

aten = torch.ops.aten


def with_loops(batch: Batch, phases: Sequence[Phase], samples: int, context: Context) -> Graph:
    """The loops take `samples` at a time. One layer's loops are ready to run; the search must plan any other's body."""
    graph, symbol = batch.graph, ROWS if batch.by_layer else PART
    sizes = {**graph.sizes, symbol: max(2, samples)}  # tracing would take a size of 1 for a constant
    scope = context.scope.inner(sizes) if batch.by_layer else Scope(sizes)
    replacements: dict[Op, list[Op]] = {op: [] for op in batch.placements if not op.is_view}
    for phase in phases:
        totals = totals_of(graph, [value for value in phase.stored if batch.splits[value] is Unsplit.SUMMED])
        replacements |= {op: [] for total in totals for op in total.absorbed}
        body = Body(batch, symbol, context.builder(phase.stored[0].origin), scope)
        replacements[graph.producer[phase.stored[-1]]] += _loop(body, phase, totals, samples, context)
    return without_dead_code(with_loops_in_place(graph, replacements))


def _loop(body: Body, phase: Phase, totals: Sequence[Total], samples: int, context: Context) -> list[Op]:
    batch, graph, after = body.batch, body.graph, context.builder(body.before.origin)
    filled: list[tuple[Value, LoopResult, Value]] = []  # (the loop's result, how it is made, its name in the body)
    accumulators, total_of = {}, {term: total for total in totals for term in total.terms}
    for total in totals:
        whole = total.accumulator(graph)
        accumulators[total] = whole.like()
        filled.append((_delivered(after, whole, total.value), LoopResult(), accumulators[total]))
    stored = set(phase.stored)
    for op in phase.ops:
        for value, piece in zip(op.values, body.add(op, batch.placements[op]).values, strict=True):
            if value in total_of:
                total = total_of[value]
                add_term(body.builder, accumulators[total], piece, total.terms[value])
            elif value in stored and isinstance(axis := batch.splits[value], Axis):
                filled.append(_stored(body, after, value, axis, piece))
    inputs = (*(inside for _, _, inside in body.operands), *(inside for _, _, inside in filled))
    inner = without_dead_code(Graph(inputs, tuple(body.builder.ops), (), body.builder.scope.sizes))
    if batch.by_layer:
        inner = with_exact_additions(inner, context.options.executor)
    dims, kinds = tuple(dim for _, dim, _ in body.operands), tuple(kind for _, kind, _ in filled)
    loop = Loop(inner, batch.extent, samples, dims, kinds, symbol=body.samples, is_batch=True)
    operands, results = (tuple(each[0] for each in entries) for entries in (body.operands, filled))
    return [*body.before.ops, Op(loop, operands, {}, results, True, body.before.origin), *after.ops]


def _stored(body: Body, after: Builder, value: Value, axis: Axis, piece: Value) -> tuple[Value, LoopResult, Value]:
    dense = value.like(stride=dense_strides(value.shape, value.layout(body.graph.sizes)))
    whole, dim = unmerged(dense, axis, body.batch.extent)
    target, piece = body.shard_of(whole, dim), body.viewed(piece, unmerged(piece, axis, body.samples)[0])
    body.builder.ops.append(call(aten.copy_.default, target, piece, result=target.like()))
    return _delivered(after, whole, value), LoopResult(dim), target


def _delivered(after: Builder, whole: Value, value: Value) -> Value:
    """The loop's result for `value`: itself, or else `whole`, from which ops in `after` then make it."""
    if whole.dtype != value.dtype:
        after.emit(aten._to_copy.default, whole, dtype=value.dtype, result=value)
    elif whole.rank != value.rank:
        after.emit(aten.view.default, whole, list(value.shape), result=value)
    else:
        return value
    return whole
