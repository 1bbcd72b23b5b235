"""Writes the ops that work on one tile's pieces.

A piece's strides only guide the memory model and the choice of kernels: the executors accept any. So types are worked
out here, and not by tracing, which takes a hundred times as long with symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from lowtide.graph.ir import NOWHERE, Op, Value, map_leaves
from lowtide.graph.kinds import is_pointwise
from lowtide.graph.sizes import Shape, Size, Sizes, concrete, dense_strides, evaluate, is_symbolic, memory_order, normal
from lowtide.graph.tiles import EDGES, PUT_TILE, STARTS, TAKE_TILE
from lowtide.passes.loops.space.grids import Axis, Grid, Halo

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_EXAMPLE_EDGE = 11


class Tile:
    """A unit has `units[number]` positions at a scale of 1. Images have `spatial` dimensions after their channels.

    The `first` ops and the `last` are the driver's, so that all the others can be one generated segment.
    """

    def __init__(self, units: Sequence[int], spatial: int, sizes: Sizes, device: torch.device) -> None:
        self.units, self.spatial, self.device, self.origin = units, spatial, device, NOWHERE
        self.sizes = {**sizes, **dict.fromkeys((*EDGES[: len(units)], *STARTS[: len(units)]), _EXAMPLE_EDGE)}
        self.own: Halo = ((0, 0),) * len(units)
        self.first: list[Op] = []
        self.ops: list[Op] = []
        self.last: list[Op] = []
        self.inputs: dict[Value, Value] = {}
        self._views: set[Value] = set()
        self._zero_outside: set[Value] = set()
        self._made: dict[Any, Value] = {}

    def scale(self, axis: Axis) -> int:
        return int(axis.scale * self.units[axis.number])

    def length(self, axis: Axis, halo: Halo) -> Size:
        before, after = halo[axis.number]
        return self.scale(axis) * EDGES[axis.number] + after - before

    def shape(self, grid: Grid, halo: Halo) -> Shape:
        return tuple(self.length(each.axis, halo) if each.axis else each.size for each in grid.factors)

    def order(self, grid: Grid) -> tuple[int, ...]:
        """Channels last, in which no library copies a convolution's tensors."""
        rank, places = len(grid.factors), [at for at, each in enumerate(grid.factors) if each.axis]
        first = rank - self.spatial
        is_image = self.spatial > 1 and first > 1 and all(at == 0 or at >= first for at in places)
        return (0, *range(first, rank), *range(1, first)) if is_image else tuple(range(rank))

    # Between whole tensors and pieces.

    def whole(self, value: Value) -> Value:
        return self.inputs.setdefault(value, value.like())

    def take(self, value: Value, grid: Grid, halo: Halo) -> Value:
        shape, order, whole = self.shape(grid, halo), self.order(grid), self._in_factors(self.whole(value), grid)
        piece = value.like(shape=shape, stride=dense_strides(shape, order))
        self._for_the_driver(self.first, TAKE_TILE, whole, self._starts(grid, halo), list(shape), order, result=piece)
        self._zero_outside.add(piece)
        return piece

    def put(self, whole: Value, piece: Value, grid: Grid) -> None:
        whole = self._in_factors(whole, grid)
        self._for_the_driver(self.last, PUT_TILE, whole, piece, self._starts(grid, self.own), result=whole.like())

    def write(self, target: Any, accumulator: Value, piece: Value) -> None:
        self._for_the_driver(self.last, target, accumulator, piece, result=accumulator.like())

    def _starts(self, grid: Grid, halo: Halo) -> list[Size]:
        axes = (each.axis for each in grid.factors)
        return [self.scale(x) * STARTS[x.number] + halo[x.number][0] if x else 0 for x in axes]

    def _in_factors(self, whole: Value, grid: Grid) -> Value:
        if whole.rank == len(shape := [each.size for each in grid.factors]):
            return whole
        view = whole.like(shape=tuple(shape), stride=dense_strides(shape))
        return self._for_the_driver(self.first, aten.view.default, whole, shape, result=view)

    def _for_the_driver(self, ops: list[Op], target: Any, *args: Any, result: Value, **kwargs: Any) -> Value:
        ops.append(Op(target, args, kwargs, (result,), origin=self.origin, interpreted=True))
        return result

    # Positions.

    def start(self, axis: Axis, halo: Halo) -> Value:
        """A piece's first position. It is a tensor, so that all tiles share their generated code."""
        if axis.number not in self._made:
            start, options = self._integers(()), {"dtype": torch.int64, "device": self.device}
            self._for_the_driver(self.first, aten.full.default, [], STARTS[axis.number], result=start, **options)
            self._made[axis.number] = start
        scaled = self.compute(aten.mul.Tensor, self._made[axis.number], self.scale(axis))
        return self.compute(aten.add.Tensor, scaled, halo[axis.number][0])

    def inside(self, grid: Grid, halo: Halo) -> Value:
        """Which of a piece's positions lie within its tensor, shaped to broadcast against it."""
        places = [(len(grid.factors) - at - 1, each.axis) for at, each in enumerate(grid.factors) if each.axis]
        masks = [self._inside(axis, halo, trailing) for trailing, axis in places]
        return reduce(lambda a, b: self.compute(aten.logical_and.default, a, b), masks)

    def _inside(self, axis: Axis, halo: Halo, trailing: int) -> Value:
        if (key := (axis.number, axis.scale, axis.length, halo[axis.number], trailing)) not in self._made:
            length = self.length(axis, halo)
            counted = self.emit(aten.arange.default, length, device=self.device, result=self._integers((length,)))
            at = self.compute(aten.add.Tensor, self.reshape(counted, (length, *[1] * trailing)), self.start(axis, halo))
            tests = (aten.ge.Scalar, 0), (aten.lt.Scalar, axis.length)
            bounds = [self.compute(test, at, bound, dtype=torch.bool) for test, bound in tests]
            self._made[key] = self.compute(aten.logical_and.default, *bounds)
        return self._made[key]

    def _integers(self, shape: Shape) -> Value:
        return Value("position", shape, dense_strides(shape), torch.int64, self.device, self.origin)

    # Ops on pieces.

    def cropped(self, piece: Value, grid: Grid, has: Halo, wanted: Halo) -> Value:
        is_zero_outside, shape = piece in self._zero_outside, self.shape(grid, wanted)
        for dim, axis in enumerate(each.axis for each in grid.factors):
            if axis and has[axis.number] != wanted[axis.number]:
                first = wanted[axis.number][0] - has[axis.number][0]
                view = piece.like(shape=(*piece.shape[:dim], shape[dim], *piece.shape[dim + 1 :]))
                piece = self.emit(aten.slice.Tensor, piece, dim, first, first + shape[dim], result=view)
        if is_zero_outside:
            self._zero_outside.add(piece)
        return piece

    def filled(self, piece: Value, grid: Grid, halo: Halo, fill: float) -> Value:
        if fill == 0 and piece in self._zero_outside:
            return piece
        scalar = piece.like(shape=(), stride=())
        self.emit(aten.full.default, [], fill, dtype=piece.dtype, device=piece.device, result=scalar)
        return self.compute(aten.where.self, self.inside(grid, halo), piece, scalar, dtype=piece.dtype)

    def compute(self, target: Any, *args: Any, dtype: torch.dtype | None = None) -> Value:
        """An elementwise op. Its result has the type of its first tensor, unless `dtype` is given."""
        tensors = [each for each in args if isinstance(each, Value)]
        rank = max(each.rank for each in tensors)
        columns = zip(*((1,) * (rank - each.rank) + each.shape for each in tensors), strict=True)
        shape = tuple(next((size for size in column if size != 1), 1) for column in columns)
        return self.emit(target, *args, result=self.new(tensors[0], shape, tensors, dtype=dtype))

    def cast(self, piece: Value, dtype: torch.dtype | None) -> Value:
        result = self.new(piece, piece.shape, [piece], dtype=dtype)
        return piece if piece.dtype == dtype else self.emit(aten._to_copy.default, piece, dtype=dtype, result=result)

    def new(self, like: Value, shape: Shape, operands: Sequence[Value], dtype: torch.dtype | None = None) -> Value:
        """A dense type, laid out as the first of the operands that has all its dimensions, as ATen does."""
        whole = (x for x in operands if x.rank == len(shape) and 0 not in x.stride)
        peer = next((x for x in whole if all(a != 1 or b == 1 for a, b in zip(x.shape, shape, strict=True))), None)
        stride = dense_strides(shape, peer.layout(self.sizes) if peer else None)
        return like.like(shape=tuple(shape), stride=stride, dtype=dtype or like.dtype)

    def reshape(self, piece: Value, shape: Sequence[Size], *, closes_gaps: bool = False) -> Value:
        if piece.shape == (shape := tuple(map(normal, shape))):
            return piece
        try:
            source = self.dense(piece) if closes_gaps else piece
            example = self._example(source).view(concrete(shape, self.sizes))
        except RuntimeError:  # no view can merge these dimensions
            return self.reshape(self.dense(piece), shape)
        return self.emit(aten.reshape.default, source, list(shape), result=_typed_as(example, piece, shape))

    def dense(self, piece: Value, *, channels_last: bool = False) -> Value:
        form = _CHANNELS_LAST.get(piece.rank, torch.contiguous_format) if channels_last else torch.contiguous_format
        order = None if form is torch.contiguous_format else (0, *range(2, piece.rank), 1)
        copy = piece.like(stride=dense_strides(piece.shape, order))
        if piece in self._views or not piece.has_strides(copy.stride):
            return self.emit(aten.clone.default, piece, memory_format=form, result=copy)
        return piece

    def blank(self, like: Value, shape: Shape) -> Value:
        """An operand of which a kernel reads only the type."""
        blank = self.new(like, shape, [like])
        options = {"dtype": like.dtype, "device": like.device}
        return self.emit(aten.empty_strided.default, list(shape), list(blank.stride), result=blank, **options)

    def call(self, op: Op, shapes: Sequence[Shape]) -> list[Value]:
        """Emit `op`, whose arguments are pieces by now, with results of these shapes."""
        follows = op.operands if is_pointwise(op) else op.operands[:1] if "stride" in op.named else ()
        typed = {value: self.new(value, shape, follows) for value, shape in zip(op.values, shapes, strict=True)}
        if op.is_view:
            args, kwargs = map_leaves((op.args, dict(op.kwargs)), self._example)
            found = op.target(*args, **kwargs)
            pairs = zip(op.results, found if op.unpacks else [found], strict=True)
            typed = {x: _typed_as(example, x, typed[x].shape) for x, example in pairs if x}
            self._views.update(typed.values())
        self.ops.append(op.but(results=tuple(x and typed[x] for x in op.results), checkpointed=False))
        return list(typed.values())

    def emit(self, target: Any, *args: Any, result: Value, **kwargs: Any) -> Value:
        self.ops.append(op := Op(target, args, kwargs, (result,), origin=self.origin))
        if op.is_view and (target is not aten.reshape.default or args[0] in self._views):
            self._views.add(result)
        return result

    def _example(self, leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return evaluate(leaf, self.sizes) if is_symbolic(leaf) else leaf
        shape, stride = concrete(leaf.shape, self.sizes), concrete(leaf.stride, self.sizes)
        return torch.empty_strided(shape, stride, dtype=leaf.dtype, device="meta")


def with_pieces(op: Op, pieces: Sequence[Value]) -> Op:
    """The same call, with `pieces` in the place of its tensor arguments."""
    remaining = iter(pieces)
    args, kwargs = map_leaves((op.args, dict(op.kwargs)), lambda x: next(remaining) if isinstance(x, Value) else x)
    return op.but(args=args, kwargs=kwargs)


def _typed_as(example: torch.Tensor, like: Value, shape: Shape) -> Value:
    """With the example's order of dimensions and its broadcasts."""
    stored = [size if step else 1 for size, step in zip(shape, example.stride(), strict=True)]
    strides = dense_strides(stored, memory_order(example.stride()))
    return like.like(
        shape=shape, stride=tuple(x if step else 0 for x, step in zip(strides, example.stride(), strict=True))
    )
