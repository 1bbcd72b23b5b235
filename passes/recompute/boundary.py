"""Where a graph's forward ends."""

from __future__ import annotations

from lowtide.cost.estimate import Model
from lowtide.graph.intrinsics import Turn, cut_of
from lowtide.graph.ir import Graph, Op


def with_boundary(graph: Graph, model: Model) -> tuple[Graph, int]:
    """The graph, and the position where its forward ends: its cut, if it has one.

    A graph that runs its own backward has no cut. It gets a `Turn` at its first backward op, or at its peak if that
    comes earlier.
    """
    marker = cut_of(graph) or next((op for op in graph.ops if isinstance(op.target, Turn)), None)
    if marker is not None:
        return graph, graph.position[marker]
    estimate = model.estimate(graph)
    position = graph.position[estimate.ops[estimate.peak_index]]
    position = min([position, *(index for index, op in enumerate(graph.ops) if op.origin.backward)])
    return graph.but(ops=[*graph.ops[:position], Op(Turn(), (), {}, ()), *graph.ops[position:]]), position
