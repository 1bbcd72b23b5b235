"""Follows the axes of an image through a graph, to find the ops that can run on a tile."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate

import torch

from lowtide.compat.schemas import OpOverload
from lowtide.graph.intrinsics import CUT, Turn
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.sizes import evaluate
from lowtide.passes.loops.region import Region
from lowtide.passes.loops.space.aligned import aligned_stencil
from lowtide.passes.loops.space.grids import Axis, Grid, Stencil
from lowtide.passes.loops.space.lookups import lookup_stencil
from lowtide.passes.loops.space.shifts import shifting_stencil
from lowtide.passes.loops.space.sliding import sliding_stencil
from lowtide.passes.loops.tiling import tensor_arguments
from lowtide.policy import policy

aten = torch.ops.aten


class Space(Region):
    """The ops that have a tensor of more than `narrow` bytes, tiled along the `dims` of `images`, the first of all."""

    def __init__(self, graph: Graph, images: Sequence[Value], dims: Sequence[int], narrow: float) -> None:
        super().__init__(graph, 1)
        self.dims, self.narrow, self.spatial = dims, narrow, images[0].rank - 2
        self.stencils: dict[Op, Stencil] = {}
        for image in images:
            if graph.producer[image] not in self.stencils and image.rank == images[0].rank:
                axes = (
                    Axis(at, dim, image.shape[dim], self._scale(image, images[0], dim)) for at, dim in enumerate(dims)
                )
                self._grow(image, Grid.of(image.shape, axes))
        self._stop_at_the_first_update()
        self._cuts: set[Op] = set()
        self._cuts = self._where_to_cut()

    def is_wide(self, value: Value) -> bool:
        return self.graph.nbytes(value) > self.narrow

    def ends_loops(self, op: Op) -> bool:
        return op.target is CUT or isinstance(op.target, Turn) or op in self._cuts

    def growth(self, op: Op) -> float:
        """By what share of the image's length it widens the halo, on the axis where that is most."""
        stencil, sizes = self.stencils[op], self.graph.sizes
        reads = ((grid, stencil.reaches[at]) for at, _, grid in self.reads(op) if grid and at in stencil.reaches)
        widths = ((own[x.number].last - own[x.number].first, x.length) for grid, own in reads for x in grid.axes)
        return max((float(width) / evaluate(length, sizes) for width, length in widths), default=0)

    def depths(self, ops: Iterable[Op]) -> Iterator[float]:
        """For each of these ops, in order, the growth along the longest chain of them that leads to it."""
        depth: dict[Value, float] = {}
        for op in ops:
            own = self.growth(op) + max(
                (depth.get(x, 0) for x, grid in self.operands(op) if self.flows(x, grid)), default=0
            )
            depth |= dict.fromkeys(op.values, own)
            yield own

    def _where_to_cut(self) -> set[Op]:
        """Without norms, halos would grow until each tile read the whole image. So a loop ends where little is live."""
        graph, loops, cuts = self.graph, defaultdict[int, list[Op]](list), set()
        for op, level in self.levels().items():
            loops[level] += [op] if op in self.stencils else []
        for ops in loops.values():
            last_read = {graph.base(value): at for at, op in enumerate(ops) for value in op.operands}
            changes = [0] * (len(ops) + 1)
            for at, value in ((at, x) for at, op in enumerate(ops) for x in op.values if x in last_read):
                changes[at + 1] += graph.nbytes(value)
                changes[last_read[value] + 1] -= graph.nbytes(value)
            live, start = list(accumulate(changes)), 0
            while length := next(
                (at for at, x in enumerate(self.depths(ops[start:])) if at and x > policy().most_halo), 0
            ):
                start = min(range(start + length, start + length // 2, -1), key=live.__getitem__)
                cuts.add(ops[start])
        return cuts

    def reads(self, op: Op) -> Iterator[tuple[int, Value, Grid | None]]:
        for index, (value, grid) in enumerate(self.operands(op)):
            yield index, value, grid if isinstance(grid, Grid) else None

    def _scale(self, image: Value, first: Value, dim: int) -> Fraction:
        """A guess for an image that no stencil leads to. A wrong one wastes tiles, and changes no result."""
        lengths = [evaluate(each.shape[dim], self.graph.sizes) for each in (image, first)]
        return Fraction(2) ** round(math.log2(lengths[0] / lengths[1]))

    def _grow(self, seed: Value, grid: Grid) -> None:
        graph, pending, met = self.graph, deque([(seed, grid)]), {seed}
        while pending:
            value, grid = pending.popleft()
            for op in filter(None, (graph.producer.get(value), *graph.users[value])):
                if op in self.stencils or not any(map(self.is_wide, (*op.operands, *op.values))):
                    continue
                if (stencil := self._stencil(op, value, grid)) is None:
                    self.obstacles.setdefault(op, value)
                    continue
                self.obstacles.pop(op, None)
                self.include(op, stencil)
                self.stencils[op] = stencil
                for other, own in stencil.tilings(op):
                    if other not in met and isinstance(own, Grid) and len(own.axes) == len(self.dims):
                        met.add(other)
                        pending.append((other, own))

    def _stencil(self, op: Op, value: Value, grid: Grid) -> Stencil | None:
        graph, tensors = self.graph, [*tensor_arguments(op), *op.values]
        is_plain = isinstance(op.target, OpOverload) and not (op.is_ordered or op.writes) and self.can_move(op)
        if not is_plain or not all(x.dtype and evaluate(x.numel, graph.sizes) for x in tensors):
            return None
        if any(x.device != value.device and x.rank for x in tensors) or any(axis.length == 1 for axis in grid.axes):
            return None
        index = tensors.index(value)
        return (
            sliding_stencil(op, index, grid)
            or shifting_stencil(op, grid, graph.sizes)
            or lookup_stencil(graph, op, index, grid)
            or aligned_stencil(graph, op, index, grid)
        )

    def _stop_at_the_first_update(self) -> None:
        """A loop may repeat any earlier op, so none can come after a write to what those read."""
        graph = self.graph
        read = {graph.root(value) for op in self.stencils for value in op.operands}
        writes = (at for at, op in enumerate(graph.ops) if not read.isdisjoint(map(graph.root, op.writes)))
        self.remove(later := graph.ops[next(writes, len(graph.ops)) :])
        for op in later:
            self.stencils.pop(op, None)


def images_in(graph: Graph) -> list[Value]:
    """The results of the forward's convolutions, the largest first."""
    made = [op.result for op in graph.ops if op.target is aten.convolution.default and not op.origin.backward]
    return sorted(made, key=lambda value: -graph.nbytes(value))
