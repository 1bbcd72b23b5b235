"""A loop over the tiles of an image, a volume or a video, and the two ops by which its body reaches whole tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from lowtide.graph.intrinsics import Loop
from lowtide.graph.sizes import Shape, Sizes, concrete, dense_strides

MOST_AXES = 3
# For each axis, a tile's length and its first position. Both count *units*: pixels of the loop's coarsest tensor.
EDGES = sympy.symbols(f"edge:{MOST_AXES}", integer=True, positive=True)
STARTS = sympy.symbols(f"start:{MOST_AXES}", integer=True, nonnegative=True)


@dataclass(frozen=True, eq=False)
class Tiles(Loop):
    """Runs `body` once for each tile of a grid of `extents` units. `rows` is the longest edge that a tile may have.

    The body is given every tensor whole. All tiles have one size, so the last ones reach past the tensors' ends.
    """

    extents: Shape = ()

    def shard_sizes(self, rows: int, sizes: Sizes) -> Sizes:
        return self.named(next(corners(concrete(self.extents, sizes), self.edges(rows))))

    def edges(self, rows: int) -> list[int]:
        """As short as that many tiles allow. Along an extent that changes they are `rows`, so that the code stays."""
        return [-(-each // -(-each // rows)) if type(each) is int else rows for each in self.extents]

    def rows_in(self, extent: int, wanted: int | None = None) -> int:
        return wanted or self.rows

    def shards(self, rows: int, sizes: Sizes) -> int:
        return math.prod(-(-extent // rows) for extent in concrete(self.extents, sizes))

    def named(self, numbers: Sequence[int]) -> Sizes:
        """One of `corners`, by the symbols of the body."""
        axes = len(self.extents)
        return dict(zip((*EDGES[:axes], *STARTS[:axes]), numbers, strict=True))

    def __str__(self) -> str:
        return f"tiles<{self.rows} of {' x '.join(map(str, self.extents))}>"


def corners(extents: Sequence[int], edges: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Each tile's edges, and then its starts."""
    for starts in itertools.product(*map(range, itertools.repeat(0), extents, edges)):
        yield *edges, *starts


def _blank_tile(whole: Tensor, starts: Sequence[int], shape: Sequence[int], order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(shape, list(order), dtype=whole.dtype, device=whole.device)


def _take_tile(whole: Tensor, starts: Sequence[int], shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A dense copy with its dimensions in `order`. It has zeros where it lies outside `whole`."""
    tile = whole.new_empty_strided(shape, dense_strides(shape, order))
    source, inside = _overlap(whole, tile, starts)
    if inside.shape != tile.shape:
        tile.zero_()
    inside.copy_(source)
    return tile


def _put_tile(whole: Tensor, tile: Tensor, starts: Sequence[int]) -> Tensor:
    Tensor.copy_(*_overlap(whole, tile, starts))
    return whole


def _overlap(whole: Tensor, tile: Tensor, starts: Sequence[int]) -> tuple[Tensor, Tensor]:
    ends = zip(starts, whole.shape, tile.shape, strict=True)
    spans = [(start, max(start, 0), max(0, start, min(start + own, size))) for start, size, own in ends]
    in_tile = tuple(slice(first - start, last - start) for start, first, last in spans)
    return whole[tuple(slice(first, last) for _, first, last in spans)], tile[in_tile]


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("take_tile(Tensor whole, SymInt[] starts, SymInt[] shape, int[] order) -> Tensor")
_library.define("put_tile(Tensor(a!) whole, Tensor tile, SymInt[] starts) -> Tensor(a!)")
_library.impl("take_tile", _take_tile, "CompositeExplicitAutograd")
_library.impl("put_tile", _put_tile, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::take_tile", _blank_tile, lib=_library)
torch.library.register_fake("lowtide::put_tile", lambda whole, *_: whole, lib=_library)
TAKE_TILE, PUT_TILE = torch.ops.lowtide.take_tile.default, torch.ops.lowtide.put_tile.default
