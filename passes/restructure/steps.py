"""A recurrence computes each step's inputs within that step, and reduces their gradients there.

unroll_steps:  f(a, b)[:, t]  =  f(a[:, t], b[:, t])        for an elementwise f that is larger than a and b

Each step is then complete in itself, so equal steps fold into one body and are recomputed in runs, as layers are.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import torch

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value, call, map_leaves
from lowtide.graph.kinds import is_low_precision, is_pointwise, reduced_dims
from lowtide.graph.layers.repeats import FEWEST_LAYERS
from lowtide.graph.ops import info
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import Shape, dense_strides
from lowtide.passes.restructure.common import is_large, is_private, taken_apart
from lowtide.proposals import Context, Proposal, summary

aten = torch.ops.aten


def unroll_steps(graph: Graph, context: Context) -> Proposal | None:
    stepped = {(x.shape, dim): x for rows, (x, dim) in taken_apart(graph).items() if len(rows) >= FEWEST_LAYERS}
    sites = []
    for (shape, dim), whole in stepped.items():
        inside = _only_in_steps(graph, shape, dim) if is_large(graph, whole) else set()
        if any(is_pointwise(op) and all(value.shape != shape for value in op.operands) for op in inside):
            graph = _Unrolling(graph, inside, shape, dim, context).unrolled()
            sites.append((f"{whole.describe(graph.sizes)} is made one step at a time", whole.origin))
    return Proposal(graph, [summary("unroll_steps", sites)]) if sites else None


def _only_in_steps(graph: Graph, shape: Shape, dim: int) -> set[Op]:
    """The ops with a result of this shape that nobody needs whole."""
    inside: set[Op] = set()
    for op in (op for op in reversed(graph.ops) if len(op.values) == 1 and op.result.shape == shape):
        is_join = op.target is aten.cat.default and [x.shape for x in op.args[0]] == [_step(shape, dim)] * shape[dim]
        is_plain = is_join or (is_pointwise(op) and not info(op).resize)
        readers = graph.users[op.result]
        if is_plain and is_private(graph, op) and all(x in inside or _takes_steps(graph, x, dim) for x in readers):
            inside.add(op)
    return inside


def _takes_steps(graph: Graph, op: Op, dim: int) -> bool:
    if op.target is aten.sum.dim_IntList:
        return bool(set(reduced_dims(op)) - {dim}) and op.args[0].dtype == op.result.dtype
    is_row = op.target in (aten.select.int, aten.unbind.int) and op.named["dim"] % op.args[0].rank == dim
    return is_row and type(op.named.get("index", 0)) is int and is_private(graph, op)


def _step(shape: Shape, dim: int) -> Shape:
    return (*shape[:dim], 1, *shape[dim + 1 :])


class _Unrolling:
    """A step's piece of a tensor keeps the dimension of time, with size 1."""

    def __init__(self, graph: Graph, inside: set[Op], shape: Shape, dim: int, context: Context) -> None:
        self.graph, self.inside, self.shape, self.dim, self.context = graph, inside, shape, dim, context
        self.on_demand: list[Op] = []
        self.after: dict[Op, list[Op]] = defaultdict(list)
        self.piece = cache(self._piece)

    def unrolled(self) -> Graph:
        graph, renamed, ops = self.graph, dict[Value, Value](), list[tuple[Op, list[Op]]]()
        for op in (op for op in graph.ops if op not in self.inside):
            builder = self.context.builder(op.origin)
            if not op.operands or graph.producer.get(op.operands[0]) not in self.inside:
                self._carry_over(op, renamed, builder)
            elif op.is_view:
                self._take_rows(op, renamed)
            else:
                self._reduce(op, builder)
            ops.append((op, builder.ops))
        wish = [each for op, new in ops for each in (*new, *self.after[op])]
        everything = [op.reading(renamed) for op in (*wish, *self.on_demand)]
        calls = [op for op in everything[: len(wish)] if not op.is_view]
        return without_dead_code(ordered(graph.but(ops=everything), calls))

    def _carry_over(self, op: Op, renamed: dict[Value, Value], builder: Builder) -> None:
        """A view of a row is taken again, since the row's strides have changed."""
        if op.is_view and op.args[0] in renamed:
            views = builder.trace(lambda *args: op.target(*args, **op.kwargs), *op.reading(renamed).args)
            renamed.update(zip(op.values, views if op.unpacks else [views], strict=True))
        else:
            builder.ops.append(op)

    def _take_rows(self, op: Op, renamed: dict[Value, Value]) -> None:
        dim = self.dim
        for index, row in enumerate(op.values, op.named.get("index", 0) % self.shape[dim]):
            piece, _ = self.piece(op.args[0], index)
            renamed[row] = row.like(stride=(*piece.stride[:dim], *piece.stride[dim + 1 :]))
            self.on_demand.append(call(aten.select.int, piece, dim, 0, result=renamed[row]))

    def _reduce(self, op: Op, builder: Builder) -> None:
        """Each step sums what it can as soon as its piece exists."""
        dims = [dim for dim in reduced_dims(op) if dim != self.dim]
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(_step(self.shape, self.dim)))
        dtype = torch.float32 if is_low_precision(op.result) else op.result.dtype
        sums = [
            op.result.like(shape=shape, stride=dense_strides(shape), dtype=dtype) for _ in range(self.shape[self.dim])
        ]
        for index, total in enumerate(sums):
            piece, source = self.piece(op.args[0], index)
            place = self.after[source] if source else builder.ops
            place.append(call(op.target, piece, dims, True, dtype=dtype, result=total))
        whole = builder.trace(lambda x: torch.cat(x, self.dim).sum(*op.args[1:]).to(op.result.dtype), sums)
        builder.define(op.result, whole)

    def _piece(self, value: Value, index: int) -> tuple[Value, Op | None]:
        """Also the last op of the step that it waits for, if it comes from the step."""
        graph, op, dim = self.graph, self.graph.producer.get(value), self.dim - len(self.shape) + value.rank
        if op is None or op not in self.inside:
            if dim < 0 or value.shape[dim] == 1:
                return value, None
            piece = value.like(shape=_step(value.shape, dim))
            self.on_demand.append(call(aten.slice.Tensor, value, dim, index, index + 1, result=piece))
            return piece, None
        if op.target is aten.cat.default:
            return (given := op.args[0][index]), graph.producer.get(graph.base(given))
        given = {operand: self.piece(operand, index) for operand in op.operands}
        shape = _step(self.shape, self.dim)
        piece = value.like(shape=shape, stride=dense_strides(shape, value.layout(graph.sizes)))
        args, kwargs = map_leaves((op.args, dict(op.kwargs)), lambda x: given[x][0] if isinstance(x, Value) else x)
        self.on_demand.append(op.but(args=args, kwargs=kwargs, results=(piece,)))
        sources = [source for _, source in given.values() if source]
        return piece, max(sources, key=graph.position.__getitem__, default=None)
