"""A batch whose loops each stay within one layer."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection

from lowtide.graph.cached import cached_property
from lowtide.graph.intrinsics import CUT, FENCE, ROWS, Loop, Turn
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import compares_bits
from lowtide.graph.layers.ports import Enter, Leave
from lowtide.passes.loops.additions import with_exact_additions
from lowtide.passes.loops.batch.region import Batch, typical_bytes
from lowtide.passes.loops.tiling import Combiner, Placement, tensor_arguments
from lowtide.policy import policy


class BatchByLayer(Batch):
    """No loop spans two layers, two recomputed stretches, or both forward and backward. The loops are ready to run.

    What passes from one loop to the next is stored, since the graph has been recomputed already.
    """

    symbol = ROWS

    def ends_loops(self, op: Op) -> bool:
        return op.target is CUT or isinstance(op.target, (Enter, Leave, Loop, Turn)) or op in self._narrow_fences

    def repeats(self, value: Value, reader: Op, *, is_stored: bool, is_repeated: bool) -> bool:
        return self.graph.producer[value].is_view

    def repeats_what_is_cheap(self, loop: Collection[Op]) -> bool:
        return not any(map(compares_bits, loop))

    def finished(self, body: Graph, executor: str) -> Graph:
        return with_exact_additions(body, executor)

    def levels(self) -> dict[Op, int]:
        """An op whose result only a later loop reads moves there, if its operands are less to store."""
        graph, level, readers = self.graph, super().levels(), defaultdict[Value, list[Op]](list)
        needed = set(map(graph.base, self.needed_whole()))
        ends = [index for index, op in enumerate(graph.ops) if self.ends_loops(op)]
        for op in (op for op in reversed(graph.ops) if op in self.placements and not op.is_view):
            sources = {graph.base(value) for value, tiling in self.operands(op) if self.flows(value, tiling)}
            own = [x for x in sources - needed if x in self.tilings and level[graph.producer[x]] == level[op]]
            grows = needed.isdisjoint(op.values) and sum(map(graph.nbytes, own)) < sum(map(graph.nbytes, op.values))
            first = min((reader for x in op.values for reader in readers[x]), key=level.__getitem__, default=None)
            if first and grows and not any(graph.position[op] < end < graph.position[first] for end in ends):
                level[op] = level[first]
            for value in sources:
                readers[value].append(op)
        for view in (op for op in self.placements if op.is_view and graph.base(op.result) in self.tilings):
            level[view] = max(level[view], level[graph.producer[graph.base(view.result)]])
        return level

    def _is_worth_placing(self, op: Op, placement: Placement) -> bool:
        """A sum that is larger than what it sums is left whole, since the loop would only add to it."""
        cut = [value for value, tiling in zip(tensor_arguments(op), placement.operands, strict=True) if tiling]
        is_larger = sum(map(self.graph.nbytes, op.values)) > sum(map(self.graph.nbytes, cut))
        only_sums = all(how is Combiner.SUM for how in placement.results)
        return not (only_sums and is_larger) and super()._is_worth_placing(op, placement)

    @cached_property
    def _narrow_fences(self) -> set[Op]:
        """The fences before recomputed stretches that little more than a layer's gradient crosses."""
        graph, found = self.graph, set()
        last_read = {graph.base(x): graph.position[op] for op in graph.ops if not op.is_view for x in op.operands}
        made: list[Value] = []
        for index, op in enumerate(graph.ops):
            if op.target is CUT or isinstance(op.target, (Enter, Leave, Turn)):
                made = []
            elif op.target is FENCE:
                made = [value for value in made if last_read.get(value, 0) > index]
                if sum(map(graph.nbytes, made)) <= policy().narrow_fence * typical_bytes(graph):
                    found.add(op)
            elif not op.is_view:
                made += (value for value in op.values if value in self.tilings)
        return found


class AroundObstacles(BatchByLayer):
    """The same, but what lies before an op that needs the whole batch, such as a choice of experts, runs once more.

    Otherwise the loop before that op stores all that the backward of its own ops will read.
    """

    def repeats(self, value: Value, reader: Op, *, is_stored: bool, is_repeated: bool) -> bool:
        maker, position = self.graph.producer[value], self.graph.position
        if maker.is_view or is_stored or maker.origin.backward or compares_bits(reader):
            return maker.is_view
        is_near = bisect(self._ends, position[maker]) == bisect(self._ends, position[reader])
        return is_near and (is_repeated or reader.origin.backward)

    @cached_property
    def _ends(self) -> list[int]:
        return [index for index, op in enumerate(self.graph.ops) if self.ends_loops(op)]
