"""The types of sharding: how a tensor is split into rows, and how an op runs on split tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowtide.graph.ir import Op, Value
from lowtide.graph.ops.arguments import tensor_arguments as tensor_arguments
from lowtide.graph.ops.record import Combiner as Combiner
from lowtide.graph.sizes import Shape, Size, product, quotient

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
class Split:
    """Dimensions of a tensor that are split as one, such as batch and time. `dims` lists the outermost first.

    `shape` is the tensor's own, or one that it is broadcast to first. A shard keeps the tensor's rank: the last of
    `dims` holds its rows, and the others have size 1. One row may be `inner` indices along that dimension, as a
    sample is where the batch has been merged with the heads.
    """

    shape: Shape
    dims: tuple[int, ...]
    window: Window | None = None
    inner: Size = 1

    @property
    def dim(self) -> int:
        return self.dims[-1]

    @property
    def extent(self) -> Size:
        """The rows of the whole loop."""
        if window := self.window:
            return product((window.outer, window.length, window.inner))
        return quotient(product(self.shape[dim] for dim in self.dims), self.inner)

    @property
    def is_ambiguous(self) -> bool:
        """Whether a tensor of this shape could be a transpose of another, with its rows elsewhere."""
        return any(self.shape.count(self.shape[dim]) > 1 for dim in self.dims)

    def with_rows(self, rows: Size) -> Shape:
        own = product((rows, self.inner))
        return tuple(own if d == self.dim else 1 if d in self.dims else size for d, size in enumerate(self.shape))

    def by_rows(self, value: Value, rows: Size) -> Value:
        """A type for `value`, which has `rows` rows, with each row's `inner` indices in a dimension of their own."""
        dim, step = self.dim, value.stride[self.dim]
        shape = (*value.shape[:dim], rows, self.inner, *value.shape[dim + 1 :])
        return value.like(shape=shape, stride=(*value.stride[:dim], product((step, self.inner)), *value.stride[dim:]))


@dataclass(frozen=True)
class Placement:
    """How an op runs inside a loop.

    `operands` has a split for each entry of `tensor_arguments`, or None if it is read whole. Each result is either
    split or combined across shards. `emit` builds the ops for one shard, if calling the op itself on the shards is not
    enough.
    """

    operands: tuple[Split | None, ...]
    results: tuple[Split | Combiner, ...]
    emit: Callable[[Body, Op, Sequence[Value]], Any] | None = None
