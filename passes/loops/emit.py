"""Replaces a region's ops by its loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import Loop, LoopResult
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import Size, evaluate
from lowtide.passes.loops.body import Body, neutral, shard_of, viewed
from lowtide.passes.loops.flatten import out_of_rows
from lowtide.passes.loops.region import Phase, Region
from lowtide.passes.loops.sums import Total, merged_totals, total_of
from lowtide.passes.loops.tiling import Tiling
from lowtide.policy import policy
from lowtide.proposals import Context

aten = torch.ops.aten

# The example row count for tracing a body. It is large, so that tracing takes no shortcut for small sizes.
_TRACED_ROWS = 997


def with_loops(
    region: Region,
    phases: Sequence[Phase],
    context: Context,
    *,
    rows: int | None = None,
    short: Collection[Value] = (),
    most_shards: int | None = None,
) -> Graph:
    """Replace the region's ops with one loop for each of `phases`, which takes `rows` at a time to begin with.

    The sums in `short` stay in their own type.
    """
    graph, shard_size = region.graph, context.options.shard_size
    rows = rows or shard_size or max(1, evaluate(region.extent, graph.sizes) // policy().first_shards)
    scope = _scope(region, rows, context)
    # Keep the views, because ops outside the region read a loop's results through them.
    replacements: dict[Op, list[Op]] = {op: [] for op in region.placements if not op.is_view}
    for phase in phases:
        totals = [total_of(value, region.combiners[value]) for value in phase.stored if value in region.combiners]
        totals = merged_totals(graph, totals, region.placements) if region.is_batch else totals
        replacements |= {op: [] for total in totals for op in total.absorbed}
        outputs: list[_Output] = [_Combined.of(each, graph, shard_size, short, context) for each in totals]
        outputs += [_Filled.of(value, region, context) for value in phase.stored if value in region.tilings]
        # A loop around wide tensors runs as early as it can, and one over layers in the place of its last result.
        anchor = graph.producer[phase.stored[-1 if region.is_batch else 0]]
        body = Body(region, context.builder(phase.stored[0].origin), scope, context.options.executor)
        replacements[anchor] += _loop(body, phase, outputs, rows, most_shards)
    return without_dead_code(with_loops_in_place(graph, replacements))


def _scope(region: Region, rows: int, context: Context) -> Scope:
    if not region.is_batch:
        return Scope({**region.graph.sizes, region.symbol: _TRACED_ROWS})
    # The search plans such a body for these rows. Tracing would take a size of 1 for a constant.
    return context.scope.inner({**region.graph.sizes, region.symbol: max(2, rows)})


@dataclass(frozen=True)
class _Output:
    """One of a loop's results: `outside` it, and `inside` its body. The ops `after` the loop give it its last form.

    The body puts its pieces of `values` into it.
    """

    values: Sequence[Value]
    outside: Value
    inside: Value
    kind: LoopResult
    after: Sequence[Op]

    def store(self, builder: Builder, value: Value, piece: Value) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class _Filled(_Output):
    tiling: Tiling
    rows: Size

    @staticmethod
    def of(value: Value, region: Region, context: Context) -> _Filled:
        tiling, after = region.tilings[value], context.builder(value.origin)
        merged = tiling.dense_piece(value, tiling.extent, region.graph.sizes)
        outside, dim = tiling.unmerged(merged, tiling.extent), tiling.unmerged_dim
        if outside.shape == value.shape:
            outside = value
        else:
            after.define(value, out_of_rows(after, viewed(after, outside, merged), tiling))
        inside = shard_of(outside, dim, region.symbol)
        return _Filled([value], outside, inside, LoopResult(dim), after.ops, tiling, region.symbol)

    def store(self, builder: Builder, value: Value, piece: Value) -> None:
        piece = viewed(builder, piece, self.tiling.unmerged(piece, self.rows))
        builder.emit(aten.copy_.default, self.inside, piece, result=self.inside.like())


@dataclass(frozen=True)
class _Combined(_Output):
    total: Total

    @staticmethod
    def of(total: Total, graph: Graph, rows: int | None, short: Collection[Value], context: Context) -> _Combined:
        value, after = total.value, context.builder(total.value.origin)
        outside = value if value in short else total.accumulator(graph, rows)
        if outside is not value:
            after.emit(aten._to_copy.default, outside, dtype=value.dtype, result=value)
        kind = LoopResult(start=neutral(total.combiner, outside.dtype))
        return _Combined(list(total.terms), outside, outside.like(), kind, after.ops, total)

    def store(self, builder: Builder, value: Value, piece: Value) -> None:
        self.total.add(builder, self.inside, value, piece)


def _loop(body: Body, phase: Phase, outputs: Sequence[_Output], rows: int, most_shards: int | None) -> list[Op]:
    region, origin = body.region, phase.stored[0].origin
    inner = region.finished(_body_of(body, phase, outputs), body.executor)
    read = [(outside, dim, inside) for outside, dim, inside in body.operands if inner.users[inside]]
    inner = inner.but(inputs=(*(inside for _, _, inside in read), *(each.inside for each in outputs)))
    dims, kinds = tuple(dim for _, dim, _ in read), tuple(each.kind for each in outputs)
    has_samples = region.is_batch or any(tiling.inner != 1 for _, tiling in body.shards if tiling)
    loop = Loop(inner, region.extent, rows, dims, kinds, most_shards, symbol=region.symbol, is_batch=has_samples)
    operands, results = tuple(outside for outside, _, _ in read), tuple(each.outside for each in outputs)
    run = Op(loop, operands, {}, results, True, origin)
    return [*body.before.ops, run, *(op for each in outputs for op in each.after)]


def _body_of(body: Body, phase: Phase, outputs: Sequence[_Output]) -> Graph:
    """The phase's ops on one shard. Each piece is stored as soon as it is made."""
    region, scope, pieces = body.region, body.builder.scope, dict[Value, Value]()
    for op in phase.ops:
        pieces.update(zip(op.values, body.add(op, region.placements[op]), strict=True))
    stored = [(output, value) for output in outputs for value in output.values]
    inputs = tuple(inside for _, _, inside in body.operands)
    computation = Graph(inputs, tuple(body.builder.ops), tuple(pieces[value] for _, value in stored), scope.sizes)
    computation = region.tidied(computation, body.executor)
    stores: dict[Op | None, Builder] = defaultdict(lambda: Builder(scope))
    for (output, value), piece in zip(stored, computation.outputs, strict=True):
        output.store(stores[computation.producer.get(piece)], value, piece)
    storing = computation.replacing({maker: [maker, *builder.ops] for maker, builder in stores.items() if maker})
    inputs += tuple(output.inside for output in outputs)
    return without_dead_code(storing.but(inputs=inputs, ops=[*storing.ops, *stores[None].ops], outputs=()))


def with_loops_in_place(graph: Graph, replacements: Mapping[Op, Sequence[Op]]) -> Graph:
    """Make the replacements, and drop the views of what now exists only in pieces."""
    result = graph.replacing(replacements)
    defined = {*result.inputs, *result.producer}
    ops = []
    for op in result.ops:
        if op.is_view and op.args[0] not in defined:
            defined.difference_update(op.values)
        else:
            ops.append(op)
    return ordered(result.but(ops=ops))
