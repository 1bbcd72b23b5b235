"""Which elements of a loop's result anything depends on. It follows the result to the masks that are applied to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, is_pointwise, is_reshape, is_zeros

aten = torch.ops.aten

# A skipped row's result is 0. These keep that finite, so that a later product with 0 is 0.
_TAME = ("neg", "add", "sub", "mul", "clone")
_FURTHEST = 12


def masks_something(graph: Graph, value: Value, depth: int = _FURTHEST) -> bool:
    """Whether it is likely to have zeros: it comes from a comparison, a mask or the caller's weights."""
    op = graph.producer.get(value)
    if value.numel == 1 or not depth:
        return False
    if op is None:
        return value.dtype is not torch.int64 or depth < _FURTHEST
    if value.dtype is torch.bool:  # but not one of positions alone, such as the window of shifted labels
        return any(x not in graph.producer for each in graph.ancestors([value]) for x in each.operands)
    if op.name in ("where", "masked_fill"):
        return any(is_zeros(graph, each) for each in op.args[1:])
    passes_zeros = op.is_view or op.target in CASTS or op.name in ("neg", "mul", "div", "clone", "index_select")
    sources = op.operands[:1] if op.name in ("div", "index_select") else op.operands
    return value.is_floating and passes_zeros and any(masks_something(graph, x, depth - 1) for x in sources)


class Needs:
    def __init__(self, graph: Graph, loop: Op, builder: Builder) -> None:
        self.graph, self.loop, self.builder = graph, loop, builder

    def of(self, value: Value, depth: int = _FURTHEST, is_tame: bool = True) -> Value | None:
        """A tensor of its shape that is true where it is needed, made by the builder. None if all of it may be."""
        graph = self.graph
        if not depth or value in graph.returned or not graph.users[value]:
            return None
        found = [self._by(op, value, depth - 1, is_tame) for op in graph.users[value]]
        return None if None in found else self.builder.trace(lambda each: reduce(torch.logical_or, each), found)

    def _by(self, op: Op, value: Value, depth: int, is_tame: bool) -> Value | None:
        if len(op.values) != 1 or op.args.count(value) != 1:
            return None
        if is_pointwise(op) and op.result.shape == value.shape:
            mask, is_needed_where = self._mask_of(op, value, is_tame)
            if mask and self._is_known_before(mask):
                return self.builder.trace(lambda x, shape: is_needed_where(x).expand(shape), mask, value.shape)
            return self.of(op.result, depth, is_tame and (op.name in _TAME or op.target in CASTS))
        undo = _undoing(op)
        later = self.of(op.result, depth, is_tame) if undo else None
        return later and undo and self.builder.trace(undo, later, value.shape, op.args[1:])

    def _mask_of(self, op: Op, value: Value, is_tame: bool) -> tuple[Value | None, Callable[[Tensor], Tensor]]:
        if op.name == "where" and value is not op.args[0]:
            return op.args[0], torch.clone if value is op.args[1] else torch.logical_not
        if op.name == "masked_fill" and value is op.args[0]:
            return op.args[1], torch.logical_not
        other = next((each for each in op.operands if each is not value), None)
        is_product = (op.name == "mul" and is_tame) or op.name in ("bitwise_and", "logical_and")
        return other if is_product and other and masks_something(
            self.graph, other, _FURTHEST - 1
        ) else None, lambda x: x != 0

    def _is_known_before(self, mask: Value) -> bool:
        graph = self.graph
        earlier = graph.ancestors([mask])
        waits = any(
            op is self.loop or (op.is_ordered and graph.position[op] > graph.position[self.loop]) for op in earlier
        )
        return not waits and graph.root(mask) not in graph.written


def _undoing(op: Op) -> Callable[..., Tensor] | None:
    """Carries what is needed of a view back to its source, given the source's shape and the view's arguments."""
    if is_reshape(op) or op.name == "alias":
        return lambda needed, shape, _: needed.reshape(shape)
    if op.target is aten.permute.default:
        return lambda needed, _, given: needed.movedim(tuple(range(needed.dim())), given[0])
    if op.target is aten.slice.Tensor:
        return lambda needed, shape, given: torch.slice_scatter(needed.new_zeros(shape), needed, *given)
    return None
