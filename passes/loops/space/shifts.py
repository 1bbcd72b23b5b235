"""Stencils of the ops that move positions along an axis: slices, constant padding and concatenation."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.sizes import Size, Sizes, evaluate
from lowtide.passes.loops.space.grids import Grid, Halo, Reach, Stencil, needed
from lowtide.passes.loops.space.tile import Tile, with_pieces
from lowtide.passes.loops.tiling import tensor_arguments
from lowtide.policy import policy

aten = torch.ops.aten


def shifting_stencil(op: Op, grid: Grid, sizes: Sizes) -> Stencil | None:
    if grid.is_merged or (offsets := _offsets(op)) is None:
        return None
    if op.name != "constant_pad_nd" and op.named["dim"] % op.result.rank not in grid.dims:
        return None
    arguments = tensor_arguments(op)
    if not all(
        x.rank == op.result.rank and all(type(own[dim]) is int for dim in grid.dims)
        for x, own in zip(arguments, offsets, strict=True)
    ):
        return None
    reaches = [[Reach.of_kernel(1, padding=own[dim]) for dim in grid.dims] for own in offsets]
    result = grid.across(op.result, reaches[0])
    grids = list(map(result.across, arguments, reaches))
    # Every tile would compute a piece that reaches that far.
    for axis in result.axes:
        near = policy().longest_shift * evaluate(axis.length, sizes)
        pairs = zip(arguments, offsets, strict=True)
        if any(min(abs(own[axis.dim]), evaluate(x.shape[axis.dim], sizes)) > max(near, 1) for x, own in pairs):
            return None
    if op.name == "slice":
        return Stencil(tuple(grids), (result,), frame=result, run=lambda tile, halo, x: x, reaches={0: reaches[0]})
    return (_padding if op.name == "constant_pad_nd" else _pasting)(op, grids, result, reaches)


def _offsets(op: Op) -> list[list[Size]] | None:
    """Where each tensor argument begins in the result."""
    rank = op.result.rank
    if op.name == "constant_pad_nd":
        return [[*op.args[1][::2], *[0] * rank][:rank][::-1]]
    if op.name not in ("slice", "slice_scatter", "cat") or op.named.get("step", 1) != 1:
        return None
    dim = op.named["dim"] % rank
    if op.name == "cat":
        starts = [0, *accumulate(each.shape[dim] if each.rank == rank else 0 for each in op.args[0][:-1])]
    elif type(start := op.named["start"] or 0) is not int or (start < 0 and type(op.args[0].shape[dim]) is not int):
        return None
    else:
        start = max(0, start + op.args[0].shape[dim]) if start < 0 else start
        starts = [-start] if op.name == "slice" else [0, start]
    return [[start if at == dim else 0 for at in range(rank)] for start in starts]


def _padding(op: Op, grids: Sequence[Grid], result: Grid, reaches: Sequence[Sequence[Reach]]) -> Stencil:
    others = [0 if op.result.rank - 1 - at // 2 in result.dims else size for at, size in enumerate(op.args[1])]

    def run(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        padded = with_pieces(op, pieces).with_arguments(pad=others)
        return tile.call(padded, [tile.shape(result, halo)]) if any(others) else pieces

    return Stencil((grids[0],), (result,), frame=result, run=run, reaches={0: reaches[0]}, fills={0: op.named["value"]})


def _pasting(op: Op, grids: Sequence[Grid], result: Grid, reaches: Sequence[Sequence[Reach]]) -> Stencil:
    def run(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        made, *later = (tile.cast(each, op.result.dtype) for each in pieces)
        for piece, grid, own in zip(later, grids[1:], reaches[1:], strict=True):
            made = tile.compute(aten.where.self, tile.inside(grid, needed(own, halo)), piece, made, dtype=made.dtype)
        return [made]

    return Stencil(tuple(grids), (result,), frame=result, run=run, reaches=dict(enumerate(reaches)))
