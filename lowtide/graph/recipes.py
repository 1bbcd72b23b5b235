"""Which ops may run a second time, and the ops that would compute a value again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.kinds import compares_bits


def can_run_again(op: Op) -> bool:
    """Whether a second call has no effect, and gives the first's results even if its operands were computed again."""
    return not (isinstance(op.target, Intrinsic) or op.is_ordered or op.writes or compares_bits(op))


@dataclass(frozen=True)
class Recipe:
    """`ops`, in the graph's order, compute some values from `sources`.

    `is_blocked` says that it stops short, at an op that cannot run again.
    """

    ops: list[Op]
    sources: list[Value]
    is_blocked: bool


def recipe_of(graph: Graph, values: Iterable[Value], through: Callable[[Value], bool]) -> Recipe:
    """Walk back from `values`, through the computed values that `through` accepts and whose ops can run again."""
    ops: set[Op] = set()
    stops: dict[Value, None] = {}
    pending, is_blocked = list(values), False
    while pending:
        value = pending.pop()
        op = graph.producer.get(value)
        if op in ops or value in stops:
            continue
        if op is None or not through(value):
            stops[value] = None
        elif can_run_again(op):
            ops.add(op)
            pending += op.operands
        else:
            stops[value], is_blocked = None, True
    sources = [value for value in stops if graph.producer.get(value) not in ops]
    return Recipe(sorted(ops, key=graph.position.__getitem__), sources, is_blocked)
