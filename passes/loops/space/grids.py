"""Where a loop's axes lie in a tensor, and which positions an op reads for the positions that it writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from lowtide.graph.cached import cached_property
from lowtide.graph.ir import Value
from lowtide.graph.sizes import Shape, Size, product, quotient
from lowtide.passes.loops.tiling import Placement, Tiling

if TYPE_CHECKING:
    from lowtide.passes.loops.space.tile import Tile

# For each of a loop's axes, how far a piece's two ends lie from those of the tile's own positions.
Halo = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Axis:
    """The loop's axis `number` in one tensor, whose `dim` is some outer size x `length` x `inner`.

    A tile has positions in proportion to `scale`, which a stride of 2 halves.
    """

    number: int
    dim: int
    length: Size
    scale: Fraction
    inner: Size = 1


class Factor(NamedTuple):
    """A dimension of a piece: an axis, or a part of the tensor's `dim` that stays whole."""

    dim: int
    size: Size
    axis: Axis | None = None


@dataclass(frozen=True)
class Grid(Tiling):
    """The axes that a tensor has. A piece of it has each as a dimension of its own, even if the tensor merges them."""

    axes: tuple[Axis, ...] = ()

    @staticmethod
    def of(shape: Shape, axes: Iterable[Axis]) -> Grid:
        axes = tuple(axes)
        return Grid(shape, tuple(axis.dim for axis in axes), axes=axes)

    @cached_property
    def factors(self) -> list[Factor]:
        factors = []
        for dim, rest in enumerate(self.shape):
            own = [axis for axis in self.axes if axis.dim == dim]
            for axis in sorted(own, key=lambda x: sum(quotient(x.inner, other.inner) is None for other in own)):
                if (outer := quotient(rest, product((axis.length, axis.inner)))) != 1:
                    factors.append(Factor(dim, outer))
                factors.append(Factor(dim, axis.length, axis))
                rest = axis.inner
            if rest != 1 or not own:
                factors.append(Factor(dim, rest))
        return factors

    @property
    def is_merged(self) -> bool:
        return len(self.factors) > len(self.shape)

    def reshaped(self, shape: Shape) -> Grid | None:
        """None if the new shape divides an axis."""
        axes = []
        for axis in self.axes:
            step = product((*self.shape[axis.dim + 1 :], axis.inner))
            inners = ((dim, quotient(step, product(shape[dim + 1 :]))) for dim in range(len(shape)))
            fits = ((dim, x) for dim, x in inners if x and quotient(shape[dim], product((x, axis.length))) is not None)
            if (found := next(fits, None)) is None:
                return None
            axes.append(replace(axis, dim=found[0], inner=found[1]))
        return Grid.of(shape, axes)

    def across(self, other: Value, reaches: Sequence[Reach], *, towards_result: bool = False) -> Grid:
        """The grid of an operand that is read with `reaches` for a result with this grid, or the other way round."""
        ratios = [1 / reach.ratio if towards_result else reach.ratio for reach in reaches]
        axes = (replace(x, length=other.shape[x.dim], scale=x.scale * ratios[x.number]) for x in self.axes)
        return Grid.of(other.shape, axes)


@dataclass(frozen=True)
class Reach:
    """A result's position `at` reads an operand's positions from `at * ratio + first` to `at * ratio + last`."""

    ratio: Fraction = Fraction(1)
    first: Fraction = Fraction(0)
    last: Fraction = Fraction(0)

    @staticmethod
    def of_kernel(span: int, stride: int = 1, padding: int = 0) -> Reach:
        return Reach(Fraction(stride), Fraction(-padding), Fraction(span - 1 - padding))

    @property
    def transposed(self) -> Reach:
        """The reach of the op's backward."""
        return Reach(1 / self.ratio, -self.last / self.ratio, -self.first / self.ratio)

    def needed(self, before: int, after: int) -> tuple[int, int]:
        return math.ceil(before * self.ratio + self.first), math.floor((after - 1) * self.ratio + self.last) + 1


def needed(reaches: Sequence[Reach], halo: Halo) -> Halo:
    return tuple(reach.needed(*ends) for reach, ends in zip(reaches, halo, strict=True))


def covering(first: Halo, second: Halo) -> Halo:
    return tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(first, second, strict=True))


@dataclass(frozen=True, kw_only=True)
class Stencil(Placement):
    """How an op runs on a tile. It runs over the positions of `frame`: its result's, or those that it sums over.

    `reaches` and `fills` go by the index of a tensor argument. One with no reach is read at the frame's positions.
    One with a fill has that value outside its tensor, where any other holds whatever was computed there.
    `run` takes the halo that is wanted and the arguments' pieces, and gives the results' pieces.
    """

    frame: Grid
    run: Callable[[Tile, Halo, list[Value]], Sequence[Value]]
    reaches: Mapping[int, Sequence[Reach]] = field(default_factory=dict)
    fills: Mapping[int, float] = field(default_factory=dict)

    def halo_of(self, index: int, halo: Halo) -> Halo:
        return needed(self.reaches[index], halo) if index in self.reaches else halo
