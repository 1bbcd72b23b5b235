"""When a write in place is one that nobody can observe."""

from __future__ import annotations

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import allocates
from lowtide.graph.layers.ports import Port
from lowtide.graph.layers.runs import runs_of
from lowtide.graph.simplify import escaping
from lowtide.graph.sizes import same_size


class Ownership:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._escaping = set(map(graph.root, escaping(graph)))
        # A tensor that passes through a port has a name on each side, and neither side sees all of its readers.
        ports = [op for op in graph.ops if isinstance(op.target, Port)] if graph.stacks else []
        self._escaping.update(graph.root(value) for op in ports for value in (*op.operands, *op.values))
        self._stack_of = runs_of(graph).stack_of
        self._last_reader = {graph.root(value): op for op in graph.ops if not op.is_view for value in op.operands}

    def can_overwrite(self, value: Value, op: Op) -> bool:
        """Whether `value` is a whole buffer of the graph's own, and `op` its last reader, by no other view."""
        graph, root = self.graph, self.graph.root(value)
        maker = graph.producer.get(root)
        if maker is None or not allocates(maker) or maker.target is CUT or maker.traits.ordered:
            return False
        if root in self._escaping or self._last_reader.get(root) is not op:
            return False
        if self._stack_of.get(maker) is not self._stack_of.get(op):  # the next layer reads it too
            return False
        is_whole = same_size(value.numel, root.numel) and value.is_dense(graph.sizes)
        return is_whole and not any(graph.root(other) is root for other in op.operands if other is not value)
