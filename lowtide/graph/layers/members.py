"""Which ops belong to each layer. The repeat gives a layer's forward; its backward and updates follow by data."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence

from lowtide.graph.checks import writes_an_input
from lowtide.graph.intrinsics import CUT, Constant
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.layers.ports import Port

# An op that serves all layers, or combines their results.
_OUTSIDE = -2


def members_of(graph: Graph, calls: Sequence[Op], starts: Sequence[int]) -> list[list[Op]]:
    """Each layer's ops, in order. This is a guess: folding compares the layers, and keeps those that are equal.

    What comes before the first layer counts as layer -1, and the rest of forward as a layer after the last.
    """
    count = len(starts) - 1
    layer: dict[Op, int] = {}
    for index, op in enumerate(calls):
        if op.target is CUT or isinstance(op.target, (Constant, Port)):
            layer[op] = _OUTSIDE
        elif index < starts[-1]:
            layer[op] = bisect_right(starts, index) - 1
    for op in calls[starts[-1] :]:
        if op.target is CUT or op.origin.backward:
            break
        if not writes_an_input(graph, op):  # the layers' buffers are all written at the end of forward
            layer.setdefault(op, count)
    bases = {op: [graph.base(value) for value in op.operands] for op in calls}
    homes = _homes(graph, layer, bases, count)
    # Every step of a recurrence reads its own row of the outputs' gradient.
    rows = Counter(op.args[0] for op in graph.ops if op.name == "select" and op.origin.backward)
    homes |= {graph.base(value): _OUTSIDE for value, taken in rows.items() if taken >= count}
    _follow_operands(graph, calls, layer, bases, homes)
    _follow_readers(graph, calls, layer, bases)
    _follow_operands(graph, calls, layer, bases, homes)
    members: list[list[Op]] = [[] for _ in range(count)]
    for op in calls:
        if 0 <= (number := layer.get(op, _OUTSIDE)) < count:
            members[number].append(op)
    return members


def _homes(graph: Graph, layer: dict[Op, int], bases: dict[Op, list[Value]], count: int) -> dict[Value, int]:
    """The layer of each weight and of each value of forward. A value that is passed on counts as the receiver's."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for op, number in layer.items():
        for value in bases[op] if number != _OUTSIDE else ():
            readers[value].add(number)
    homes = {value: number for op, number in layer.items() for value in op.values}
    for value, numbers in readers.items():
        inner = numbers - {-1, count}
        if len(inner) > 2 or (value not in graph.producer and len(numbers) > 1):
            homes[value] = _OUTSIDE
        elif inner or value not in graph.producer:
            homes[value] = max(inner or numbers)
    # Equal constants were merged, so one that a layer makes may serve any other.
    return homes | {value: _OUTSIDE for op in layer if not op.operands and not op.is_ordered for value in op.values}


def _follow_operands(
    graph: Graph, calls: Sequence[Op], layer: dict[Op, int], bases: dict[Op, list[Value]], homes: dict[Value, int]
) -> None:
    """An op joins the layer whose weights or saved values it reads, or else the one that made its main operand."""
    producer, position = graph.producer, graph.position
    for op in calls:
        if op in layer:
            continue
        known = {x: homes[x] if x in homes else layer.get(producer.get(x), _OUTSIDE) for x in bases[op]}  # type: ignore[arg-type]
        numbers = set(known.values()) - {_OUTSIDE}
        if len(numbers) == 2:
            sources = [value for value, number in known.items() if number != _OUTSIDE]
            main = max(sources, key=lambda x: (x in homes, graph.nbytes(x), position.get(producer.get(x), -1)))  # type: ignore[arg-type]
            layer[op] = known[main]
        elif numbers:
            layer[op] = numbers.pop() if len(numbers) == 1 else _OUTSIDE


def _follow_readers(graph: Graph, calls: Sequence[Op], layer: dict[Op, int], bases: dict[Op, list[Value]]) -> None:
    """An op that reads nothing of any layer, such as a step count's, joins the one layer that reads it."""
    read_by: dict[Value, int] = {}
    for op in reversed(calls):
        if op not in layer and (numbers := {read_by[value] for value in op.values if value in read_by}):
            layer[op] = numbers.pop() if len(numbers) == 1 else _OUTSIDE
        if (number := layer.get(op)) is not None:
            for value in bases[op]:
                if read_by.setdefault(value, number) != number:
                    read_by[value] = _OUTSIDE
