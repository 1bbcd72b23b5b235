"""Views cost nothing, so code takes each one just before its first reader."""

from __future__ import annotations

from lowtide.graph.ir import Graph, Op, Value


def views_for(graph: Graph, values: tuple[Value, ...], defined: set[Value]) -> list[Op]:
    """The views that must be taken, in order, before `values` can be read. Adds their results to `defined`."""
    views: list[Op] = []
    for value in values:
        chain = []
        while value not in defined and (op := graph.producer.get(value)) and op.is_view:
            chain.append(op)
            defined.update(op.values)
            value = op.args[0]
        views += reversed(chain)
    return views
