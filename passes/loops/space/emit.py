"""Writes one loop over tiles for each phase.

A body is written backward from what it stores: each op is asked for a halo, and asks its operands for a longer one. So
no tile adds to another's positions, and a sum takes each position once.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

import torch

from lowtide.compat.size_functions import FloorDiv, Max
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import LoopResult
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import reduced_dims
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import Size, dense_strides, evaluate, normal, product
from lowtide.graph.tiles import EDGES, Tiles
from lowtide.options import Options
from lowtide.passes.loops.body import neutral
from lowtide.passes.loops.emit import with_loops_in_place
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.space.grids import Axis, Grid, Halo, covering
from lowtide.passes.loops.space.region import Space
from lowtide.passes.loops.space.tile import Tile
from lowtide.passes.loops.sums import accumulator_type
from lowtide.passes.loops.tiling import Combiner
from lowtide.passes.volumes import directly
from lowtide.policy import policy
from lowtide.proposals import Context
from lowtide.target.devices import target_of

aten = torch.ops.aten

_EXTREMES = {Combiner.MAX: aten.maximum.default, Combiner.MIN: aten.minimum.default}


def with_tiles(space: Space, phases: Iterable[Phase], whole: Collection[Value], context: Context) -> Graph:
    """Only loops read what is stored, but for the values in `whole`. So the others are laid out as their pieces are."""
    graph, homes = space.graph, dict[Value, Value]()
    replacements: dict[Op, list[Op]] = {op: [] for op in space.stencils if not op.is_view}
    for phase in phases:
        writer = _Writer(space, phase, homes, context.builder(phase.stored[-1].origin))
        replacements[graph.producer[phase.stored[-1]]] += writer.ops(whole, context.options)
    return without_dead_code(with_loops_in_place(graph, replacements))


class _Writer:
    """`homes` has the tensor in which an earlier loop stored each value. The ops of `after` follow the loop."""

    def __init__(self, space: Space, phase: Phase, homes: dict[Value, Value], after: Builder) -> None:
        self.space, self.phase, self.homes, self.after = space, phase, homes, after
        axes = [axis for op in phase.ops for _, _, grid in space.reads(op) if grid for axis in grid.axes]
        axes += [axis for op in phase.ops for axis in space.stencils[op].frame.axes]
        units = [math.lcm(*(x.scale.denominator for x in axes if x.number == at)) for at in range(len(space.dims))]
        self.tile = Tile(units, space.spatial, space.graph.sizes, phase.stored[0].device)
        self.results: dict[Value, tuple[Value, LoopResult]] = {}
        self.halos: dict[Op, Halo] = {}
        self.taken: dict[tuple[Value, Grid], Halo] = {}
        self.pieces: dict[tuple[Value, Grid], tuple[Value, Halo]] = {}

    def ops(self, whole: Collection[Value], options: Options) -> list[Op]:
        self._find_halos()
        for op in (op for op in self.phase.ops if op in self.halos):
            self._add(op, whole)
        tile = self.tile
        ops = map(directly, tile.ops) if options.allows("direct_convolutions") else tile.ops
        inputs = (*tile.inputs.values(), *(inside for inside, _ in self.results.values()))
        body = without_dead_code(Graph(inputs, (*tile.first, *ops, *tile.last), (), tile.sizes))
        read = {outside: inside for outside, inside in tile.inputs.items() if body.users[inside]}
        body = body.but(inputs=(*read.values(), *inputs[len(tile.inputs) :]))
        frames = [self.space.stencils[self.space.graph.producer[value]].frame for value in self.phase.stored]
        extents = tuple(map(self._extent, zip(*(frame.axes for frame in frames), strict=True)))
        longest = max(extents, key=lambda extent: evaluate(extent, tile.sizes))
        rows = -(-evaluate(longest, tile.sizes) // math.ceil(policy().first_shards ** (1 / len(extents))))
        kinds = tuple(kind for _, kind in self.results.values())
        loop = Tiles(body, longest, rows, (None,) * len(read), kinds, symbol=EDGES[0], extents=extents)
        return [Op(loop, tuple(read), {}, tuple(self.results), True, self.after.origin), *self.after.ops]

    def _extent(self, axes: Sequence[Axis]) -> Size:
        counts = {(axis.length, self.tile.scale(axis)) for axis in axes}
        return normal(Max(*(FloorDiv(length + scale - 1, scale) for length, scale in counts)))

    def _is_made_here(self, value: Value, grid: Grid) -> bool:
        return self.space.flows(value, grid) and value not in self.homes

    def _find_halos(self) -> None:
        producer = self.space.graph.producer
        self.halos = {producer[value]: self.tile.own for value in self.phase.stored}
        for op in (op for op in reversed(self.phase.ops) if op in self.halos):
            for index, value, grid in self.space.reads(op):
                if grid:
                    halo = self.space.stencils[op].halo_of(index, self.halos[op])
                    if self._is_made_here(value, grid):
                        self.halos[producer[value]] = covering(halo, self.halos.get(producer[value], halo))
                    else:
                        self.taken[value, grid] = covering(halo, self.taken.get((value, grid), halo))

    def _add(self, op: Op, whole: Collection[Value]) -> None:
        stencil, halo, tile = self.space.stencils[op], self.halos[op], self.tile
        tile.origin = op.origin
        pieces = [
            self._piece(value, grid, stencil.halo_of(at, halo), stencil.fills.get(at)) if grid else tile.whole(value)
            for at, value, grid in self.space.reads(op)
        ]
        made = stencil.run(tile, halo, pieces)
        if stencil.results[0] is Combiner.MOMENTS:
            return self._add_moments(op, *made)
        for value, how, piece in zip(op.values, stencil.results, made, strict=True):
            if isinstance(how, Grid) and value not in self.homes:
                self.pieces[value, how] = piece, halo
            if value not in self.phase.stored:
                continue
            if isinstance(how, Grid):
                self._store(value, how, is_read_whole=value in whole)
            elif isinstance(how, Combiner):
                self._combine(value, how, piece)
        return None

    def _piece(self, value: Value, grid: Grid, halo: Halo, fill: float | None) -> Value:
        if (value, grid) not in self.pieces:
            taken = self.taken[value, grid]
            self.pieces[value, grid] = self.tile.take(self.homes.get(value, value), grid, taken), taken
        piece, has = self.pieces[value, grid]
        piece = self.tile.cropped(piece, grid, has, halo)
        return piece if fill is None else self.tile.filled(piece, grid, halo, fill)

    def _result(self, outside: Value, kind: LoopResult) -> Value:
        self.results[outside] = outside.like(), kind
        return self.results[outside][0]

    def _store(self, value: Value, grid: Grid, *, is_read_whole: bool) -> None:
        shape = tuple(each.size for each in grid.factors)
        home = value if is_read_whole else value.like(shape=shape, stride=dense_strides(shape, self.tile.order(grid)))
        self.tile.put(self._result(home, LoopResult(grid.dim)), self._piece(value, grid, self.tile.own, None), grid)
        self.homes[value] = home

    def _combine(self, value: Value, combiner: Combiner, piece: Value) -> None:
        # There may be thousands of tiles, as there are of shards that have one row.
        dtype = accumulator_type(self.space.graph, value, rows=1) if combiner is Combiner.SUM else value.dtype
        outside = value if dtype == value.dtype else value.like(dtype=dtype)
        total = self._result(outside, LoopResult(start=neutral(combiner, dtype)))
        if combiner is Combiner.SUM:
            self.tile.write(aten.add_.Tensor, total, piece)
        else:
            self.tile.write(aten.copy_.default, total, self.tile.compute(_EXTREMES[combiner], total, piece))
        if outside is not value:
            self.after.emit(aten._to_copy.default, outside, dtype=value.dtype, result=value)

    def _add_moments(self, op: Op, *own: Value) -> None:
        """Chan's update, which subtracts no two large numbers."""
        tile, compute = self.tile, self.tile.compute
        dtype = torch.float64 if target_of(op.result.device).has_float64 else torch.float32
        outside = [op.result.like(shape=x.shape, stride=dense_strides(x.shape), dtype=dtype) for x in own]
        count, mean, _ = totals = [self._result(each, LoopResult()) for each in outside]
        own_count, own_mean, own_squares = (tile.cast(each, dtype) for each in own)
        both = compute(aten.add.Tensor, count, own_count)
        apart = compute(aten.sub.Tensor, own_mean, mean)
        share = compute(aten.div.Tensor, own_count, compute(aten.clamp_min.default, both, 1))
        step = compute(aten.mul.Tensor, apart, share)
        between = compute(aten.mul.Tensor, compute(aten.mul.Tensor, apart, step), count)
        terms = own_count, step, compute(aten.add.Tensor, own_squares, between)
        for total, term in zip(totals, terms, strict=True):
            tile.write(aten.add_.Tensor, total, term)
        correction = 1 if op.named["correction"] is None else op.named["correction"]
        freedom = product(op.args[0].shape[dim] for dim in reduced_dims(op)) - correction
        variance = self.after.emit(aten.div.Tensor, outside[2], freedom, result=outside[2].like())
        for value, wide in zip(op.results, (variance, outside[1]), strict=True):
            if value:
                self.after.emit(aten._to_copy.default, wide, dtype=value.dtype, result=value)
