"""The vocabulary of sharding: how a tensor is cut into rows, and what an op makes of such tensors."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowtide.graph.ir import Op, Value, leaves
from lowtide.graph.sizes import Shape, Size, product

if TYPE_CHECKING:
    from lowtide.passes.shard.body import Body


@dataclass(frozen=True)
class Window:
    """Seen as [outer, length, inner], the loop's rows of which a tensor has only `size` from `start` in the middle.

    That is what `logits[:, :-1]` leaves. The loop computes the other rows too, and discards them.
    """

    outer: Size
    length: Size
    inner: Size
    start: Size
    size: Size


@dataclass(frozen=True)
class Split:
    """Dimensions of a tensor that are cut as one, the slowest first, such as batch and time.

    `shape` is the tensor's own, or one that it is broadcast to first. A shard keeps its rank: the last of `dims`
    holds the rows, and the others become 1.
    """

    shape: Shape
    dims: tuple[int, ...]
    window: Window | None = None

    @property
    def dim(self) -> int:
        return self.dims[-1]

    @property
    def extent(self) -> Size:
        """The rows of the whole loop."""
        window = self.window
        return product((window.outer, window.length, window.inner) if window else (self.shape[d] for d in self.dims))

    @property
    def is_ambiguous(self) -> bool:
        """Whether a tensor of this shape could be a transpose of another, with its rows elsewhere."""
        return any(self.shape.count(self.shape[dim]) > 1 for dim in self.dims)

    def with_rows(self, rows: Size) -> Shape:
        return tuple(rows if d == self.dim else 1 if d in self.dims else size for d, size in enumerate(self.shape))


class Combiner(enum.Enum):
    """How the shards' partial results make the whole."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    LOG_SUM = enum.auto()


@dataclass(frozen=True)
class Placement:
    """An op inside a loop. It has a split, or None for the whole, for each entry of `tensor_arguments`.

    `emit` makes the shard's results from the operands' shards, where that takes more than the op itself.
    """

    operands: tuple[Split | None, ...]
    results: tuple[Split | Combiner, ...]
    emit: Callable[[Body, Op, Sequence[Value]], Any] | None = None


def tensor_arguments(op: Op) -> list[Value]:
    """With repeats, since `x @ x.T` needs `x` in two ways."""
    return [leaf for leaf in leaves((op.args, dict(op.kwargs))) if isinstance(leaf, Value)]
