"""Stencils of the ops that have no halo: they keep each position apart, or combine all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_low_precision, is_pointwise, is_reduction, reduced_dims
from lowtide.graph.ops import info
from lowtide.graph.ops.record import Labels
from lowtide.graph.sizes import Shape, product, same_size
from lowtide.passes.loops.body import neutral
from lowtide.passes.loops.placement import only_reshapes
from lowtide.passes.loops.space.grids import Grid, Halo, Stencil
from lowtide.passes.loops.space.tile import Tile, with_pieces
from lowtide.passes.loops.tiling import Combiner, tensor_arguments
from lowtide.target.devices import target_of

aten = torch.ops.aten

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_COMBINED = (Combiner.SUM, Combiner.MAX, Combiner.MIN)


def aligned_stencil(graph: Graph, op: Op, index: int, grid: Grid) -> Stencil | None:
    """`index` counts the op's tensor arguments, and then its results. The tensor there has `grid`."""
    if only_reshapes(graph, op):
        return _reshape(op, index, grid)
    record, arguments = info(op), tensor_arguments(op)
    signature = record.split(op) if record.split else None
    # Outside a tensor, a piece holds values that an op might reject.
    may_reject = record.checks_values or (op.name in _DIVISIONS and not op.result.is_floating and len(arguments) > 1)
    if not signature or signature.private_results or may_reject or record.keeps_layouts or record.reads_storage:
        return None
    labels = [*signature.operands, *signature.results]
    if None in (tiled := [labels[index][axis.dim] for axis in grid.axes]):
        return None
    grids = [_matching(x, own, tiled, grid) for x, own in zip((*arguments, *op.values), labels, strict=True)]
    if not all(grids):
        return None
    found = [each for each in grids if each]
    operands, results = found[: len(arguments)], found[len(arguments) :]
    fills: dict[int, float] = {}
    if not is_pointwise(op):  # they may be indices
        fills = {at: 0 for at, x in enumerate(arguments) if x.dtype is torch.int64 and not op.is_view}
    combiner = Combiner.MOMENTS if op.target is aten.var_mean.correction else signature.combiner
    if any(len(each.axes) < len(grid.axes) for each in results):
        if any(each.axes for each in results) or not signature.ignores_zeros:
            return None
        if combiner is Combiner.MOMENTS:
            return Stencil(
                (grid,), (combiner,) * len(results), frame=grid, run=partial(_moments, op, grid), fills={0: 0}
            )
        if op.name == "sum" and op.result.is_floating:
            return Stencil((grid,), (combiner,), frame=grid, run=partial(_sum, op, grid), fills={0: 0})
        if combiner not in _COMBINED:
            return None
        fills = {at: neutral(combiner, x.dtype) for at, x in enumerate(arguments)}
    run = _in_factors if is_pointwise(op) or (is_reduction(op) and "dim" in op.named) else _as_it_is
    return Stencil(
        tuple(each if each.axes else None for each in operands),
        tuple(each if each.axes else combiner for each in results),
        frame=grid,
        run=partial(run, op, operands, results),
        fills=fills,
    )


def _matching(value: Value, labels: Labels, tiled: Labels, known: Grid) -> Grid | None:
    """It lacks the axes that it is broadcast along."""
    axes, labels = [], list(labels)
    for axis, label in zip(known.axes, tiled, strict=True):
        if label in labels and (size := value.shape[labels.index(label)]) != 1:
            if not same_size(size, known.shape[axis.dim]):
                return None
            axes.append(replace(axis, dim=labels.index(label)))
    return Grid.of(value.shape, axes)


def _reshape(op: Op, index: int, grid: Grid) -> Stencil | None:
    if (other := grid.reshaped((op.args[0] if index else op.result).shape)) is None:
        return None
    source, result = (other, grid) if index else (grid, other)
    return Stencil(
        (source,), (result,), frame=result, run=lambda tile, halo, x: [tile.reshape(x[0], tile.shape(result, halo))]
    )


def _in_factors(
    op: Op, operands: Sequence[Grid], results: Sequence[Grid], tile: Tile, halo: Halo, pieces: list[Value]
) -> list[Value]:
    """Elementwise ops and reductions need not merge the axes, which would take a copy."""
    shapes = [tile.shape(each, halo) for each in results]
    if is_pointwise(op):
        if results[0].is_merged:
            pairs = zip(pieces, operands, strict=True)
            pieces = [tile.reshape(x, _broadcast(tile, grid, results[0], halo)) if x.rank else x for x, grid in pairs]
        return tile.call(with_pieces(op, pieces), shapes)
    if not operands[0].is_merged:
        return tile.call(with_pieces(op, pieces), shapes)
    dims = _reduced_factors(op, operands[0])
    if isinstance(op.named["dim"], int) and len(dims) > 1:
        return _as_it_is(op, operands, results, tile, halo, pieces)
    kept = [1 if dim in dims else size for dim, size in enumerate(pieces[0].shape)]
    shape = tuple(size for dim, size in enumerate(kept) if op.named["keepdim"] or dim not in dims)
    call = with_pieces(op, pieces).with_arguments(dim=dims[0] if isinstance(op.named["dim"], int) else dims)
    return list(map(tile.reshape, tile.call(call, [shape] * len(shapes)), shapes))


def _broadcast(tile: Tile, operand: Grid, result: Grid, halo: Halo) -> Shape:
    """The shape in which an operand's piece lines up with the result's."""
    missing, sizes = len(result.shape) - len(operand.shape), zip(result.factors, tile.shape(result, halo), strict=True)
    return tuple(1 if operand.shape[x.dim - missing] == 1 else size for x, size in sizes if x.dim >= missing)


def _reduced_factors(op: Op, grid: Grid) -> list[int]:
    return [at for at, each in enumerate(grid.factors) if each.dim in reduced_dims(op)]


def _as_it_is(
    op: Op, operands: Sequence[Grid], results: Sequence[Grid], tile: Tile, halo: Halo, pieces: list[Value]
) -> list[Value]:
    def merged(grid: Grid) -> Shape:
        dims = groupby(zip(grid.factors, tile.shape(grid, halo), strict=True), lambda pair: pair[0].dim)
        return tuple(product(size for _, size in sizes) for _, sizes in dims)

    pieces = [tile.reshape(x, merged(grid), closes_gaps=True) for x, grid in zip(pieces, operands, strict=True)]
    call = with_pieces(op, list(map(tile.dense, pieces)) if info(op).contiguous_statistics else pieces)
    shapes = list(map(merged, results))
    if resize := info(op).resize:
        call = resize(call.but(results=(op.result.like(shape=shapes[0]), *op.results[1:])))
    return [tile.reshape(x, tile.shape(grid, halo)) for x, grid in zip(tile.call(call, shapes), results, strict=True)]


def _widened(tile: Tile, piece: Value) -> Value:
    """A CPU's norms sum in float64, and every kernel sums 16-bit numbers in float32."""
    is_exact = target_of(piece.device).is_cpu and not is_low_precision(piece)
    return tile.cast(
        piece, torch.promote_types(piece.dtype or torch.float32, torch.float64 if is_exact else torch.float32)
    )


def _summed(tile: Tile, terms: Value, dims: list[int]) -> Value:
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(terms.shape))
    return tile.emit(aten.sum.dim_IntList, terms, dims, True, result=tile.new(terms, shape, [terms]))


def _sum(op: Op, grid: Grid, tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
    return [tile.reshape(_summed(tile, _widened(tile, pieces[0]), _reduced_factors(op, grid)), op.result.shape)]


def _moments(op: Op, grid: Grid, tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
    """The tile's count, its mean, and its sum of squared deviations from that."""
    x, dims = _widened(tile, pieces[0]), _reduced_factors(op, grid)
    inside = tile.inside(grid, halo)
    positions = tile.emit(aten.sum.default, inside, result=inside.like(shape=(), stride=(), dtype=torch.int64))
    others = product(grid.factors[dim].size for dim in dims if not grid.factors[dim].axis)
    count = tile.compute(aten.mul.Tensor, positions, others)
    mean = tile.compute(aten.div.Tensor, _summed(tile, x, dims), tile.compute(aten.clamp_min.default, count, 1))
    deviations = tile.filled(tile.compute(aten.sub.Tensor, x, mean), grid, halo, 0)
    squares = _summed(tile, tile.compute(aten.mul.Tensor, deviations, deviations), dims)
    return [count, *(tile.reshape(each, op.result.shape) for each in (mean, squares))]
