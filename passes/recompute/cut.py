"""Which forward values to save, as a minimum cut: a saved value costs its bytes, and a repeated op its price."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import networkx as nx
from networkx.algorithms.flow import boykov_kolmogorov

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.passes.recompute.exposure import Exposure
from lowtide.passes.recompute.stable import stability

# The price of repeating an op, in bytes; None forbids it.
Price = Callable[[Op], "int | None"]

_SOURCE, _SINK = "source", "sink"


def needed_later(graph: Graph, boundary: int) -> list[Value]:
    """The values made before `boundary` that an op after it reads, directly or through a view."""
    position, producer = graph.position, graph.producer
    read = dict.fromkeys(graph.base(x) for op in graph.ops[boundary + 1 :] if not op.is_view for x in op.operands)
    return [value for value in read if value in producer and position[producer[value]] < boundary]


def ops_to_repeat(graph: Graph, boundary: int, price: Price) -> set[Op]:
    needed = needed_later(graph, boundary)
    sources = _Sources(graph, boundary, set(needed), price)
    capacities: dict[tuple[object, object], int | None] = {}
    pending, seen = list(needed), set(needed)
    for value in needed:
        capacities[value, _SINK] = None
    while pending:
        value = pending.pop()
        op = graph.producer[value]
        capacities[op, value] = sources.saving(value)
        if (_SOURCE, op) in capacities:
            continue
        capacities[_SOURCE, op] = sources.repeating(op)
        if capacities[_SOURCE, op] is None:
            continue
        for part in sources.to_copy(op):
            capacities[_SOURCE, part], capacities[part, op] = graph.nbytes(part), None
        for operand in map(graph.base, op.operands):
            if operand in graph.producer:
                capacities[operand, op] = None
                pending += [] if operand in seen else [operand]
                seen.add(operand)
    return {node for node in _sink_side(capacities) if isinstance(node, Op)}


class _Sources:
    def __init__(self, graph: Graph, boundary: int, needed: set[Value], price: Price) -> None:
        self.graph, self.needed, self.price = graph, needed, price
        self.is_stable, cut = stability(graph, boundary), graph.ops[boundary]
        self.handed_out = set(map(graph.root, cut.operands if cut.target is CUT else ()))
        self.returned = set(map(graph.root, graph.returned))
        self.exposure = Exposure(graph)

    def to_copy(self, op: Op) -> list[Value]:
        """The parts of inputs that forward must copy if `op` is repeated."""
        inputs = [value for value in op.operands if self.graph.root(value) not in self.graph.producer]
        return [self.exposure.part_read(value) for value in inputs if self.exposure.needs_copy(value, to_repeat=False)]

    def saving(self, value: Value) -> int | None:
        root = self.graph.root(value)
        if root in self.handed_out:
            # An output costs nothing to save. But the user may change it in place, so save it only if backward already
            # reads it.
            return 0 if value in self.needed else None
        return 0 if root in self.returned else self.graph.nbytes(value) + 1

    def repeating(self, op: Op) -> int | None:
        # CUDA's attention also returns its lengths, which nothing reads.
        used = [value for value in op.values if self.graph.users[value]]
        can_repeat = self.is_stable(op) and all(value.dtype for value in (*op.operands, op.result, *used))
        return self.price(op) if can_repeat else None


def _sink_side(capacities: dict[tuple[object, object], int | None]) -> list[object]:
    """The nodes on the sink's side of a minimum cut. On a tie, it takes the one that repeats the fewest ops."""
    # Merge the ops that cannot be repeated into the source. The network then falls into many small components.
    fixed = {head for (tail, head), capacity in capacities.items() if tail is _SOURCE and capacity is None}
    infinite = 1 + sum(capacity or 0 for capacity in capacities.values())
    numbers: dict[object, int] = defaultdict(lambda: len(numbers))
    source, sink = numbers[_SOURCE], numbers[_SINK]
    network = nx.DiGraph()
    for (tail, head), capacity in capacities.items():
        if head not in fixed:
            tail_number = source if tail in fixed else numbers[tail]
            network.add_edge(tail_number, numbers[head], capacity=infinite if capacity is None else capacity)
    nodes, beyond = list(numbers), []
    inner = network.subgraph(node for node in network if node not in (source, sink))
    for component in nx.weakly_connected_components(inner):
        if len(component) > 1:
            part = nx.DiGraph()
            part.add_nodes_from((source, sink))
            part.add_edges_from(network.in_edges(component, data=True))
            part.add_edges_from((node, sink, network[node][sink]) for node in component if sink in network[node])
            beyond += nx.minimum_cut(part, source, sink, flow_func=boykov_kolmogorov)[1][1]
    return [nodes[number] for number in beyond]
