"""A region: the ops of a graph that are to run in loops, and how each does.

Each proposer grows its own kind of region from its seeds. `phases.py` divides any region into loops, and `emit.py`
writes them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from lowtide.graph.intrinsics import CUT, FENCE, ROWS, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.layers.runs import runs_of
from lowtide.graph.order import dependences
from lowtide.graph.sizes import Size
from lowtide.passes.loops.placement import placements_of
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling, tensor_arguments


@dataclass(frozen=True)
class Phase:
    """One loop: its ops, and those of their results that are needed whole afterwards."""

    ops: list[Op]
    stored: list[Value]


class Region:
    """Its loops have `extent` rows. `obstacles` are the ops that meet those rows in a value, and cannot be included.

    Each result of an op in `placements` is in `tilings`, `combiners` or `private`.
    """

    # What the loops' bodies call their count of rows.
    symbol = ROWS
    # Whether the bodies hold a model's layers, and not just the few ops around some wide tensors.
    is_batch = False

    def __init__(self, graph: Graph, extent: Size) -> None:
        self.graph, self.extent = graph, extent
        self.placements: dict[Op, Placement] = {}
        self.tilings: dict[Value, Tiling] = {}
        self.combiners: dict[Value, Combiner] = {}
        self.private: set[Value] = set()
        self.obstacles: dict[Op, Value] = {}
        forward = graph.ops[: graph.position[cut]] if graph.written and (cut := cut_of(graph)) else ()
        updated_early = {graph.root(value) for op in forward for value in op.writes}
        self._changing = updated_early | graph.written.difference(graph.inputs)

    def place(self, op: Op, value: Value, tiling: Tiling) -> Placement | None:
        """How `op` would run in the region's loops, if at all, given that its tensor `value` has `tiling`."""
        ways = placements_of(self.graph, op, value, tiling) if self.can_move(op) else ()
        return next((placement for placement in ways if self.accepts(op, placement)), None)

    def include(self, op: Op, placement: Placement) -> None:
        self.placements[op] = placement
        for value, how in zip(op.values, placement.results, strict=True):
            if isinstance(how, Tiling):
                self.tilings[value] = how
            elif isinstance(how, Combiner):
                self.combiners[value] = how
            else:
                self.private.add(value)

    def remove(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.placements.pop(op, None)
            for value in op.values:
                self.tilings.pop(value, None)
                self.combiners.pop(value, None)
                self.private.discard(value)

    def operands(self, op: Op) -> Iterator[tuple[Value, Tiling | None]]:
        return zip(tensor_arguments(op), self.placements[op].operands, strict=True)

    def flows(self, value: Value, tiling: Tiling | None) -> bool:
        """Whether `value` is made with this `tiling`, so that a reader in the same loop can take its shards."""
        return value in self.private if tiling is None else self.tilings.get(value) == tiling

    def can_move(self, op: Op) -> bool:
        """In a loop the op would run at another time, so it must not touch memory that is overwritten meanwhile."""
        return self._changing.isdisjoint(map(self.graph.root, (*op.operands, *op.values)))

    def needed_whole(self) -> list[Value]:
        needed = list(self.graph.returned)
        for op in self.graph.ops:
            if op in self.placements:
                needed += [value for value, tiling in self.operands(op) if not self.flows(value, tiling)]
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

    # What differs between the kinds of region.

    def accepts(self, op: Op, placement: Placement) -> bool:
        return True

    def ends_loops(self, op: Op) -> bool:
        """Whether no loop may have ops from both sides of `op`."""
        return op.target is FENCE

    def repeats(self, value: Value, reader: Op, *, is_stored: bool, is_repeated: bool) -> bool:
        """Whether the loop of `reader` computes `value`, which an earlier loop made, again.

        `is_stored` says that the earlier loop stores it anyway, and `is_repeated` that `reader` is itself repeated.
        """
        return False

    def repeats_what_is_cheap(self, loop: Collection[Op]) -> bool:
        """Whether the loop with these ops also computes again whatever takes only a few light ops."""
        return False

    def made_inside(self, value: Value, tiling: Tiling | None) -> Placement | None:
        """How a body makes `value` for itself although its op is outside the region. None if it reads it."""
        return None

    def tidied(self, computation: Graph, executor: str) -> Graph:
        """A last change to a body before it gets the ops that store its outputs."""
        return computation

    def finished(self, body: Graph, executor: str) -> Graph:
        """A last change to a whole body, whose sums are plain calls of `add_`."""
        return body
