"""Stencils of lookups by indices that no input affects, and of their backward.

That is how torch writes every kind of interpolation, and padding by reflection or replication. The indices are computed
while planning, to see how far they reach.
"""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op, Value, map_leaves
from lowtide.graph.kinds import is_factory, is_pointwise
from lowtide.graph.sizes import evaluate, is_symbolic
from lowtide.passes.loops.space.grids import Grid, Halo, Reach, Stencil, covering, needed
from lowtide.passes.loops.space.tile import Tile, with_pieces
from lowtide.passes.loops.tiling import tensor_arguments
from lowtide.policy import policy
from lowtide.target.devices import target_of

aten = torch.ops.aten

LOOKUPS = ("index", "_unsafe_index", "index_put", "_unsafe_index_put")
# A generated kernel may round a computed position the other way.
_MARGIN = 1
# Bicubic interpolation reads four positions, and so stays within this many of the place that it stands for.
_ALWAYS_NEAR = 8


def lookup_stencil(graph: Graph, op: Op, index: int, grid: Grid) -> Stencil | None:
    if op.name not in LOOKUPS or grid.is_merged or not op.named.get("accumulate", True):
        return None
    arguments, adds = tensor_arguments(op), "accumulate" in op.named
    table, rows = op.args[0], op.args[2] if adds else op.result
    indices = {dim: each for dim, each in enumerate(op.args[1]) if each is not None}
    if 0 < index <= len(indices) or not _keeps_dimensions(table, indices, rows):
        return None
    found = [_reach(graph, indices[dim], table.shape[dim]) if dim in indices else Reach() for dim in grid.dims]
    if None in found:
        return None
    reaches = [each for each in found if each]
    of_rows = grid if index == len(indices) + 1 else grid.across(rows, reaches, towards_result=True)
    of_table, last = of_rows.across(table, reaches), max(indices)
    axes = {axis.dim: axis for axis in of_rows.axes}
    own = [
        Grid.of(x.shape, [replace(axes[dim], dim=x.rank - 1 - last + dim)]) if dim in axes else None
        for dim, x in indices.items()
    ]

    def from_the_piece(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        """The indices, counted from the start of the table's piece."""
        moved = dict(zip(indices, pieces, strict=True))
        for axis in (axis for axis in of_table.axes if axis.dim in moved):
            at = tile.compute(aten.sub.Tensor, moved[axis.dim], tile.start(axis, halo))
            moved[axis.dim] = tile.compute(aten.clamp.default, at, 0, tile.length(axis, halo) - 1)
        return list(moved.values())

    def look_up(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        moved = from_the_piece(tile, needed(reaches, halo), pieces[1:])
        return tile.call(with_pieces(op, [pieces[0], *moved]), [tile.shape(of_rows, halo)])

    if not adds:
        return Stencil((of_table, *own), (of_rows,), frame=of_rows, run=look_up, reaches={0: reaches})
    backward = [each.transposed for each in reaches]

    def add(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        written = covering(halo, needed(reaches, needed(backward, halo)))
        shape = tile.shape(of_table, written)
        zeros = tile.compute(aten.zeros_like.default, tile.blank(pieces[-1], shape))
        call = with_pieces(op, [zeros, *from_the_piece(tile, written, pieces[1:-1]), pieces[-1]])
        # In torch 2.13, a CPU's generated scatter between two layouts writes past the end of its last vector.
        (added,) = tile.call(call.but(interpreted=target_of(tile.device).is_cpu), [shape])
        return [tile.compute(aten.add.Tensor, tile.cropped(added, of_table, written, halo), pieces[0])]

    spread, fills = dict.fromkeys(range(1, len(arguments)), backward), {len(arguments) - 1: 0}
    return Stencil((of_table, *own, of_rows), (of_table,), frame=of_table, run=add, reaches=spread, fills=fills)


def _keeps_dimensions(table: Value, indices: dict[int, Value], rows: Value) -> bool:
    """Whether each dimension of the result comes from that of the table, by an index that varies along no other."""
    last = max(indices)
    if table.rank != rows.rank or len(indices) != last - min(indices) + 1:
        return False
    whole = all(rows.shape[dim] == size for dim, size in enumerate(table.shape) if dim not in indices)
    return whole and all(
        x.dtype is torch.int64 and x.rank > last - dim and x.numel == x.shape[dim - last - 1] == rows.shape[dim]
        for dim, x in indices.items()
    )


def _reach(graph: Graph, index: Value, length: Any) -> Reach | None:
    if (numbers := _computed(graph, index)) is None or numbers.min() < 0:
        return None
    length, count = evaluate(length, graph.sizes), numbers.numel()
    ratio = Fraction(round(length / count)) if length >= count else Fraction(1, round(count / length))
    away = numbers.flatten() * ratio.denominator - torch.arange(count, device="cpu") * ratio.numerator
    first, last = (Fraction(int(each), ratio.denominator) for each in away.aminmax())
    is_near = last - first <= max(_ALWAYS_NEAR, policy().longest_shift * length)
    return Reach(ratio, first - _MARGIN, last + _MARGIN) if is_near else None


def _computed(graph: Graph, value: Value) -> Tensor | None:
    """Its contents at the graph's present sizes, unless they depend on an input."""
    known: dict[Value, Tensor] = {}

    def given(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return known[leaf] if isinstance(leaf, Value) else evaluate(leaf, graph.sizes) if is_symbolic(leaf) else leaf

    for op in sorted(graph.ancestors([value]), key=graph.position.__getitem__):
        if op.unpacks or not (is_factory(op) or is_pointwise(op) or op.is_view) or not known.keys() >= set(op.operands):
            return None
        args, kwargs = map_leaves((op.args, dict(op.kwargs)), given)
        known[op.result] = op.target(*args, **kwargs)
    return known.get(value)
