"""Stencils of the ops that slide a kernel along an image: convolutions and pooling, in both directions.

On a tile they pad nothing. The piece that they read is that much longer, and has the padding's value outside the image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.sizes import Shape, Size
from lowtide.passes.loops.space.grids import Grid, Halo, Reach, Stencil, needed
from lowtide.passes.loops.space.tile import Tile, with_pieces
from lowtide.passes.loops.tiling import Combiner, tensor_arguments

aten = torch.ops.aten

_MAX_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "_low_memory_max_pool_with_offsets")
_AVERAGES = ("avg_pool2d", "avg_pool3d")
_TO_INDICES = "_low_memory_max_pool_offsets_to_indices"
POOL_GRADIENTS = tuple(f"{name}_backward" for name in (*_MAX_POOLS[:2], *_AVERAGES))


@dataclass(frozen=True)
class _Kernel:
    """Its lists go by the tensors' dimensions. Those before `first` are the batch and the channels."""

    op: Op
    first: int
    spans: Sequence[int]
    strides: Sequence[int]
    paddings: Sequence[int]

    @staticmethod
    def of(op: Op) -> _Kernel | None:
        named, rank = op.named, op.args[0].rank
        given = named["weight"].shape[2:] if "weight" in named else named["kernel_size"]
        count = len(given) if "weight" in named or op.name.startswith("_low") else 3 if "3d" in op.name else 2

        def each(numbers: Any, before: int) -> list[int]:
            numbers = [numbers] if isinstance(numbers, int) else list(numbers)
            return [before] * (rank - count) + numbers * (count // len(numbers))

        dilations = each(named.get("dilation", 1), 1)
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(each(given, 1), dilations, strict=True)]
        kernel = _Kernel(op, rank - count, spans, each(named["stride"] or given, 1), each(named["padding"], 0))
        return kernel if all(type(x) is int for x in (*spans, *kernel.strides, *kernel.paddings)) else None

    def reaches(self, grid: Grid, *, spreads: bool = False) -> list[Reach]:
        """Of the op that shrinks the image. One that `spreads` must also write the gaps that its stride leaves."""
        spans = list(map(max, self.spans, self.strides)) if spreads else self.spans
        return [Reach.of_kernel(spans[dim], self.strides[dim], self.paddings[dim]) for dim in grid.dims]

    def pads(self, grid: Grid) -> bool:
        return bool(self.op.named.get("ceil_mode")) or any(self.paddings[dim] for dim in grid.dims)

    def laid_out(self, tile: Tile, image: Value) -> Value:
        """A pooling kernel takes any strides, but would mistake those of an image without a batch."""
        if "weight" in self.op.named:
            return tile.dense(image, channels_last=True)
        return image if self.first > 1 else tile.dense(image)

    def on(self, pieces: Sequence[Value], grid: Grid, **tiled: Sequence[int]) -> Op:
        """The call on pieces. `tiled` has lists of arguments for the axes, whose padding is otherwise 0."""
        changes = {}
        for name, numbers in ({"padding": [0] * len(grid.dims)} | tiled).items():
            old = self.paddings[self.first :] if name == "padding" else self.op.named[name]
            old, new = (
                list(old) * ((len(self.spans) - self.first) // len(old)),
                dict(zip(grid.dims, numbers, strict=True)),
            )
            changes[name] = [new.get(dim, number) for dim, number in enumerate(old, self.first)]
        return with_pieces(self.op, pieces).with_arguments(**changes)


def sliding_stencil(op: Op, index: int, grid: Grid) -> Stencil | None:
    convolves = op.target in (aten.convolution.default, aten.convolution_backward.default)
    if not (convolves or op.name in (*_MAX_POOLS, *_AVERAGES, *POOL_GRADIENTS, _TO_INDICES)):
        return None
    tensors, kernel = [*tensor_arguments(op), *op.values], _Kernel.of(op)
    if kernel is None or grid.is_merged or (convolves and (1 in grid.dims or tensors[index] is op.named["weight"])):
        return None
    counts = op.name.startswith("avg") and kernel.pads(grid) and not op.named["divisor_override"]
    if counts and (op.named["ceil_mode"] or not op.named["count_include_pad"]):
        return None  # the divisor changes at the image's edge
    if op.name == _TO_INDICES:
        return _offsets_to_indices(kernel, grid)
    if op.name == "convolution_backward":
        return _weight_gradient(kernel, index, grid) if list(op.named["output_mask"]) == [False, True, False] else None
    is_result = index >= len(tensors) - len(op.values)
    if op.name in POOL_GRADIENTS and index == 1:
        return None
    spreads = op.name in POOL_GRADIENTS or bool(op.named.get("transposed"))
    reaches = [each.transposed if spreads else each for each in kernel.reaches(grid, spreads=spreads)]
    result = grid if is_result else grid.across(op.result, reaches, towards_result=True)
    return (_spreading if spreads else _shrinking)(kernel, result.across(op.args[0], reaches), result, reaches)


def _shrinking(kernel: _Kernel, source: Grid, result: Grid, reaches: Sequence[Reach]) -> Stencil:
    op = kernel.op

    def run(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        image = kernel.laid_out(tile, pieces[0])
        made = tile.call(kernel.on([image, *pieces[1:]], source), [tile.shape(result, halo)] * len(op.values))
        if op.name.endswith("with_indices") and len(made) > 1:
            made[1] = _renumbered(tile, made[1], kernel.first, source, needed(reaches, halo), to_image=True)
        return made

    fills = {0: -math.inf if op.name in _MAX_POOLS else 0} if kernel.pads(source) else {}
    operands = (source, *[None] * (len(tensor_arguments(op)) - 1))
    return Stencil(operands, (result,) * len(op.values), frame=result, run=run, reaches={0: reaches}, fills=fills)


def _spreading(kernel: _Kernel, source: Grid, result: Grid, reaches: Sequence[Reach]) -> Stencil:
    """It writes all that its piece reaches, and the positions that are not complete are cut off."""
    op, has_indices = kernel.op, "indices" in kernel.op.named

    def run(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        written = needed([each.transposed for each in reaches], needed(reaches, halo))
        image = kernel.laid_out(tile, pieces[0])
        if op.name == "convolution":
            spare = [min(wanted[0] - has[0], has[1] - wanted[1]) for has, wanted in zip(written, halo, strict=True)]
            written = tuple((before + cut, after - cut) for (before, after), cut in zip(written, spare, strict=True))
            gaps = [max(0, kernel.strides[dim] - kernel.spans[dim]) for dim in result.dims]
            call = kernel.on([image, *pieces[1:]], result, padding=spare, output_padding=gaps)
        else:
            indices = [_renumbered(tile, x, kernel.first, result, written, to_image=False) for x in pieces[2:]]
            call = kernel.on([image, tile.blank(image, tile.shape(result, written)), *indices], result)
            # With a stride beyond the kernel, rounding up would ask for one more position.
            call = (
                call.with_arguments(ceil_mode=False) if len(result.dims) == len(result.shape) - kernel.first else call
            )
        return [tile.cropped(tile.call(call, [tile.shape(result, written)])[0], result, written, halo)]

    operands = (source, None, source) if has_indices else (source, *[None] * (len(tensor_arguments(op)) - 1))
    return Stencil(operands, (result,), frame=result, run=run, reaches={0: reaches, 2: reaches}, fills={0: 0})


def _weight_gradient(kernel: _Kernel, index: int, grid: Grid) -> Stencil | None:
    """Each tile sums over its own positions of the smaller image."""
    op, reaches = kernel.op, kernel.reaches(grid)
    small, large = (1, 0) if op.named["transposed"] else (0, 1)
    if index not in (small, large):
        return None
    frame = grid if index == small else grid.across(op.args[small], reaches, towards_result=True)
    grids = {small: frame, large: frame.across(op.args[large], reaches)}

    def run(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        images = [kernel.laid_out(tile, each) for each in pieces[:2]]
        return tile.call(kernel.on([*images, pieces[2]], frame, output_padding=[0] * len(reaches)), [op.result.shape])

    operands = grids[0], grids[1], None
    return Stencil(operands, (Combiner.SUM,), frame=frame, run=run, reaches={large: reaches}, fills={0: 0, 1: 0})


def _offsets_to_indices(kernel: _Kernel, grid: Grid) -> Stencil:
    op, reaches = kernel.op, kernel.reaches(grid)
    image = grid.across(op.result.like(shape=(*grid.shape[: kernel.first], *op.named["input_size"])), reaches)

    def run(tile: Tile, halo: Halo, pieces: list[Value]) -> list[Value]:
        read = needed(reaches, halo)
        call = kernel.on(pieces, grid).with_arguments(input_size=list(tile.shape(image, read)[kernel.first :]))
        return [_renumbered(tile, tile.call(call, [pieces[0].shape])[0], kernel.first, image, read, to_image=True)]

    return Stencil((grid,), (grid,), frame=grid, run=run)


def _renumbered(tile: Tile, indices: Value, first: int, image: Grid, halo: Halo, *, to_image: bool) -> Value:
    """Max pooling counts positions row by row. This goes between their numbers in a piece and in the whole image."""
    shapes: list[Shape] = [tile.shape(image, halo), image.shape]
    (old, new), axes = shapes if to_image else shapes[::-1], {axis.dim: axis for axis in image.axes}
    terms: list[Value] = []
    step: Size = 1
    for dim in reversed(range(first, len(old))):
        at = tile.compute(aten.remainder.Scalar, indices, old[dim])
        indices = tile.compute(aten.floor_divide.default, indices, old[dim])
        if dim in axes:
            at = tile.compute(aten.add.Tensor if to_image else aten.sub.Tensor, at, tile.start(axes[dim], halo))
            at = tile.compute(aten.clamp.default, at, 0, new[dim] - 1)
        term = tile.compute(aten.mul.Tensor, at, step)
        terms.append(tile.compute(aten.add.Tensor, terms[-1], term) if terms else term)
        step *= new[dim]
    return terms[-1]
