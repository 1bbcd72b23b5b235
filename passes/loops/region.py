"""What the passes that make loops share: a set of ops that run on pieces, and the loop that each op belongs in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lowtide.graph.intrinsics import CUT, FENCE, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.layers.runs import runs_of
from lowtide.graph.ops.arguments import tensor_arguments
from lowtide.graph.order import dependences, ordered

How = TypeVar("How")


@dataclass(frozen=True)
class Phase:
    """One loop: its ops, and those of their results that are needed whole afterwards."""

    ops: list[Op]
    stored: list[Value]


class Placed(Generic[How]):
    """`placements` says how each op runs in a loop, and `splits` how each of their results is divided."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.placements: dict[Op, Any] = {}
        self.splits: dict[Value, How] = {}
        forward = graph.ops[: graph.position[cut]] if graph.written and (cut := cut_of(graph)) else ()
        updated_early = {graph.root(value) for op in forward for value in op.writes}
        self._changing = updated_early | graph.written.difference(graph.inputs)

    def operands(self, op: Op) -> Iterator[tuple[Value, How | None]]:
        return zip(tensor_arguments(op), self.placements[op].operands, strict=True)

    def flows(self, value: Value, split: How | None) -> bool:
        """Whether `value` is made with this `split`, so that a reader in the same loop can take each shard directly."""
        return split is not None and self.splits.get(value) == split

    def can_move(self, op: Op) -> bool:
        """In a loop the op would run at another time, so it must not touch memory that is overwritten meanwhile."""
        return self._changing.isdisjoint(map(self.graph.root, (*op.operands, *op.values)))

    def ends_loops(self, op: Op) -> bool:
        """Whether no loop may have ops from both sides of `op`."""
        return op.target is FENCE

    def needed_whole(self) -> list[Value]:
        needed = list(self.graph.returned)
        for op in self.graph.ops:
            if op in self.placements:
                needed += [value for value, split in self.operands(op) if not self.flows(value, split)]
            elif not op.is_view:
                needed += op.operands
        return needed

    def levels(self) -> dict[Op, int]:
        """For an op of the region, the first loop that it can be in. For another, how many loops must precede it."""
        graph, needs, placed = self.graph, dependences(self.graph), self.placements
        level: dict[Op, int] = {}
        floor = after_all = 0
        stack_of, stack = runs_of(graph).stack_of, None
        for op in graph.ops:
            inside = op in placed
            waits = {
                graph.producer.get(x) for x, how in (self.operands(op) if inside else ()) if not self.flows(x, how)
            }
            level[op] = max(
                (level[need] + (need in placed and (not inside or need in waits)) for need in needs[op]), default=0
            )
            if self.ends_loops(op):
                floor = after_all
            if op.target is CUT:
                level[op] = max(level[op], after_all)
            elif inside:
                if stack_of.get(op) is not stack:  # one loop cannot serve both a folded body and what is around it
                    floor, stack = after_all, stack_of.get(op)
                level[op] = max(level[op], floor)
                after_all = max(after_all, level[op] + 1)
        return level


def with_loops_in_place(graph: Graph, replacements: Mapping[Op, Sequence[Op]]) -> Graph:
    """Make the replacements, and drop the views of what now exists only in pieces."""
    result = graph.replacing(replacements)
    defined = {*result.inputs, *result.producer}
    ops = []
    for op in result.ops:
        if op.is_view and op.args[0] not in defined:
            defined.difference_update(op.values)
        else:
            ops.append(op)
    return ordered(result.but(ops=ops))
