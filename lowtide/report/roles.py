"""What each tensor that a graph makes is for: a gradient of a weight, an activation, or a temporary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from lowtide.graph.intrinsics import CUT, Loop
from lowtide.graph.ir import Graph, Op, Value


def roles_in(graph: Graph, weights: Collection[Value]) -> dict[Value, str]:
    """The role of each root value.

    A whole step does not mark its gradients. They are recognised by having a weight's size and being read after
    backward.
    """
    backward, updates = _phases(graph)
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for value in () if op.is_view else op.operands:
            readers[graph.root(value)].append(op)
    returned = set(map(graph.root, graph.returned))
    # A recomputed op keeps its forward origin, so it is recognised by its position instead.
    turn = min(map(graph.position.__getitem__, backward), default=len(graph.ops))
    repeated = {op for op in graph.ops[turn:] if op not in updates}
    weight_sizes = {weight.numel for weight in weights}
    roles = {}
    for root, maker in graph.producer.items():
        leaves_backward = root in returned or any(op in updates for op in readers[root])
        feeds_backward = repeated if graph.position[maker] < turn else backward
        is_loop = isinstance(maker.target, Loop)
        if (maker in backward or is_loop) and root.numel in weight_sizes and (leaves_backward or is_loop):
            roles[root] = "gradients"
        elif maker not in backward and maker not in updates and not feeds_backward.isdisjoint(readers[root]):
            roles[root] = "activations"
        else:
            roles[root] = "temporaries"
    return roles


def _phases(graph: Graph) -> tuple[set[Op], set[Op]]:
    """The ops of backward, and the others that depend on them. A repeated op of forward is in neither."""
    backward, updates = set(), set()
    has_cut = any(op.target is CUT for op in graph.ops)
    for op in graph.ops:
        makers = [graph.producer.get(value) for value in op.operands]
        follows = any(maker in backward or maker in updates for maker in makers)
        if op.target is CUT or op.origin.backward or (has_cut and follows):
            backward.add(op)
        elif follows:
            updates.add(op)
    # An op whose result backward reads is part of backward, whatever origin a rewrite gave it.
    feeding = graph.ancestors(value for op in backward for value in op.operands) & updates
    return backward | feeding, updates - feeding
