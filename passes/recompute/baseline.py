"""Divides a graph into forward and backward as `torch.compile` would. Every candidate starts from this."""

from __future__ import annotations

from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Intrinsic, Op
from lowtide.graph.kinds import is_factory, is_heavy, is_inlinable
from lowtide.passes.recompute.boundary import with_boundary
from lowtide.passes.recompute.cut import ops_to_repeat
from lowtide.passes.recompute.repeat import with_repeats
from lowtide.passes.recompute.stable import stability
from lowtide.proposals import Context


def partitioned(graph: Graph, context: Context) -> Graph:
    """Repeat what the user checkpointed, and what generated kernels can repeat at no cost."""
    checkpointed = any(op.checkpointed for op in graph.ops)
    if cut_of(graph) is None and not checkpointed and not any(op.origin.backward for op in graph.ops):
        return graph
    graph, boundary = with_boundary(graph, context.model)
    if checkpointed:
        marked = filter(_is_checkpointed_call, graph.ops[:boundary])
        graph = with_repeats(graph, boundary, set(filter(stability(graph, boundary), marked)))
        graph, boundary = with_boundary(graph.but(ops=[_unmarked(op) for op in graph.ops]), context.model)
    fuses = context.options.executor == "inductor"
    stored = _read_by_library_calls(graph, boundary)

    def price(op: Op) -> int | None:
        is_free = is_inlinable(op) and op not in stored if fuses else is_factory(op)
        return 0 if is_free and not op.is_ordered else None

    return with_repeats(graph, boundary, ops_to_repeat(graph, boundary, price))


def _is_checkpointed_call(op: Op) -> bool:
    return op.checkpointed and not isinstance(op.target, Intrinsic) and not op.is_view


def _unmarked(op: Op) -> Op:
    return op.but(checkpointed=False) if op.checkpointed else op


def _read_by_library_calls(graph: Graph, boundary: int) -> set[Op | None]:
    """The ops whose results a library call reads in backward. Repeating one is not free, since it cannot be fused."""
    readers = [op for op in graph.ops[boundary:] if is_heavy(op)]
    return {graph.producer.get(graph.base(value)) for op in readers for value in op.operands}
