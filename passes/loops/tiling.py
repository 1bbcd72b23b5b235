"""Where a loop's rows lie in a tensor, and how an op runs on a few of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowtide.graph.cached import cached_property
from lowtide.graph.ir import Op, Value
from lowtide.graph.ops.arguments import tensor_arguments as tensor_arguments
from lowtide.graph.ops.record import Combiner as Combiner
from lowtide.graph.sizes import Shape, Size, Sizes, dense_strides, evaluate, normal, product, quotient

if TYPE_CHECKING:
    from lowtide.passes.loops.body import Body


@dataclass(frozen=True)
class Window:
    """The part of a loop's rows that a sliced tensor has, as `logits[:, :-1]` does.

    With the loop's rows viewed as [outer, length, inner], the tensor has `[:, start : start + size, :]`. The loop
    computes the other rows too, and discards them.
    """

    outer: Size
    length: Size
    inner: Size
    start: Size
    size: Size


@dataclass(frozen=True)
class Tiling:
    """Dimensions of a tensor that are divided as one, such as batch and time. `dims` lists the outermost first.

    `shape` is the tensor's own, or one that it is broadcast to first. A shard keeps the tensor's rank: the last of
    `dims` holds its rows, and the others have size 1.

    That dimension may hold more than the rows: it is `outer` x the rows x `inner`. A batch that was merged with the
    heads has an `inner`, and one that was merged into the time steps has an `outer`. Only a single dimension with no
    window can have an `outer`.
    """

    shape: Shape
    dims: tuple[int, ...]
    window: Window | None = None
    inner: Size = 1
    outer: Size = 1

    @property
    def dim(self) -> int:
        return self.dims[-1]

    @cached_property
    def extent(self) -> Size:
        """The rows of the whole loop."""
        if window := self.window:
            return product((window.outer, window.length, window.inner))
        return quotient(product(self.shape[dim] for dim in self.dims), product((self.outer, self.inner)))

    @property
    def is_ambiguous(self) -> bool:
        """Whether a tensor of this shape could be a transpose of another, with its rows elsewhere."""
        return any(self.shape.count(self.shape[dim]) > 1 for dim in self.dims)

    def is_plain_for(self, value: Value) -> bool:
        """Whether all the loop's rows lie in one dimension of `value` as it is."""
        return value.shape == self.shape and len(self.dims) == 1 and not self.window

    def with_rows(self, rows: Size) -> Shape:
        own = product((self.outer, rows, self.inner))
        return tuple(own if d == self.dim else 1 if d in self.dims else size for d, size in enumerate(self.shape))

    def piece(self, value: Value, rows: Size, sizes: Sizes) -> Value:
        """The type that `value` has if it is computed from `rows` rows. Strides that step over all rows shrink."""
        if not self.is_plain_for(value):
            return self.dense_piece(value, rows, sizes, keeps_broadcasts=True)
        span = evaluate(value.stride[self.dim], sizes) * evaluate(self.inner, sizes) * evaluate(self.extent, sizes)

        def shrunk(stride: Size) -> Size:
            each = quotient(stride, self.extent) if 0 < span <= evaluate(stride, sizes) else None
            return stride if each is None else normal(each * rows)

        return value.like(shape=self.with_rows(rows), stride=tuple(map(shrunk, value.stride)))

    def dense_piece(self, value: Value, rows: Size, sizes: Sizes, *, keeps_broadcasts: bool = False) -> Value:
        """A type for `rows` rows of `value`, with its order of strides and no gaps."""
        shape = self.with_rows(rows)
        broadcast = {dim for dim, stride in enumerate(value.stride) if keeps_broadcasts and stride == 0}
        stored = [1 if dim in broadcast else size for dim, size in enumerate(shape)]
        strides = dense_strides(stored, value.layout(sizes))
        return value.like(shape=shape, stride=tuple(0 if dim in broadcast else x for dim, x in enumerate(strides)))

    @property
    def unmerged_dim(self) -> int:
        """Where `unmerged` puts the rows."""
        return self.dim if self.outer == 1 else self.dim + 1

    def unmerged(self, piece: Value, rows: Size) -> Value:
        """The type of `piece`, which has `rows` rows, viewed with those as a dimension of their own."""
        dim, step = self.dim, piece.stride[self.dim]
        shape, stride = [rows], [product((step, self.inner))]
        if self.outer != 1:
            shape, stride = [self.outer, *shape], [product((step, self.inner, rows)), *stride]
        if self.inner != 1:
            shape, stride = [*shape, self.inner], [*stride, step]
        return piece.like(
            shape=(*piece.shape[:dim], *shape, *piece.shape[dim + 1 :]),
            stride=(*piece.stride[:dim], *stride, *piece.stride[dim + 1 :]),
        )


@dataclass(frozen=True)
class Placement:
    """How an op runs inside a loop.

    `operands` has a tiling for each entry of `tensor_arguments`, or None if it is read whole. Each result is tiled, or
    combined across shards, or else private: with None, each shard has its own, which only the same loop may read.
    A kernel's notes to its own backward are private.

    `emit` builds the ops for one shard, if calling the op itself on the shards is not enough.
    """

    operands: tuple[Tiling | None, ...]
    results: tuple[Tiling | Combiner | None, ...]
    emit: Callable[[Body, Op, Sequence[Value]], Any] | None = None

    @staticmethod
    def whole(op: Op) -> Placement:
        """Each shard runs all of `op` for itself."""
        return Placement((None,) * len(tensor_arguments(op)), (None,) * len(op.values))

    @property
    def is_sum(self) -> bool:
        return Combiner.SUM in self.results

    def tilings(self, op: Op) -> list[tuple[Value, Tiling]]:
        """The op's tensors that are tiled."""
        pairs = zip((*tensor_arguments(op), *op.values), (*self.operands, *self.results), strict=True)
        return [(value, how) for value, how in pairs if isinstance(how, Tiling)]
