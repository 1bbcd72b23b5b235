"""Divides a region into loops, and decides what a later loop computes again and what it reads from a stored copy.

If an op reads a value whole, it must be in a later loop than the ops that make that value. Examples are a sum over all
rows, a tangent, and the result of an op outside the region.
"""

from __future__ import annotations

from collections import defaultdict

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_heavy
from lowtide.graph.recipes import recipe_of
from lowtide.passes.loops.region import Phase, Region
from lowtide.policy import policy


def phases_of(region: Region) -> list[Phase]:
    return list(Division(region).phases().values())


class Division:
    def __init__(self, region: Region) -> None:
        self.region, self.graph, self.level = region, region.graph, region.levels()
        self.stored: dict[int, set[Value]] = defaultdict(set)
        self.ends = [index for index, op in enumerate(self.graph.ops) if region.ends_loops(op)]
        for value in region.needed_whole():
            self._store(value)

    def phases(self) -> dict[int, Phase]:
        """The loops by their levels. The last is decided first, since it tells the earlier ones what to store."""
        phases = {}
        for level in reversed(range(max(self.stored, default=-1) + 1)):
            if ops := sorted(self._ops_of(level), key=self.graph.position.__getitem__):
                phases[level] = Phase(ops, [value for op in ops for value in op.values if value in self.stored[level]])
        return dict(reversed(phases.items()))

    def _store(self, value: Value) -> None:
        if (op := self.graph.producer.get(base := self.graph.base(value))) in self.region.placements:
            self.stored[self.level[op]].add(base)

    def _is_stored(self, value: Value) -> bool:
        return value in self.stored[self.level[self.graph.producer[value]]]

    def _ops_of(self, level: int) -> set[Op]:
        while True:
            ops, wanted = self._traced_back(level)
            if self.region.repeats_what_is_cheap(ops):
                return self._with_cheap_recipes(ops, wanted, level)
            fresh = [base for base in map(self.graph.base, wanted) if self.graph.producer.get(base) in ops]
            is_settled = all(map(self._is_stored, fresh))
            for value in wanted:
                self._store(value)
            # If one reader needs the stored copy, as a comparison does, no other may have the value computed again.
            if is_settled:
                return ops

    def _traced_back(self, level: int) -> tuple[set[Op], list[Value]]:
        """The ops that make what this loop stores, and the earlier loops' values that it reads and does not repeat."""
        region, graph, ops, wanted = self.region, self.graph, set[Op](), list[Value]()
        makers = sorted({graph.producer[value] for value in self.stored[level]}, key=graph.position.__getitem__)
        pending, seen = [(op, False) for op in makers], set[tuple[Op, bool]]()
        while pending:
            if (entry := pending.pop()) in seen:
                continue
            seen.add(entry)
            op, is_repeated = entry
            ops.add(op)
            for value, tiling in region.operands(op):
                if not region.flows(value, tiling):
                    self._store(value)
                    continue
                maker = graph.producer[value]
                if self.level[maker] == level or value in region.private:
                    pending.append((maker, is_repeated))
                elif region.repeats(value, op, is_stored=self._is_stored(value), is_repeated=is_repeated):
                    pending.append((maker, is_repeated or not maker.is_view))
                else:
                    wanted.append(value)
        return ops, wanted

    def _with_cheap_recipes(self, ops: set[Op], wanted: list[Value], level: int) -> set[Op]:
        """Add the ops that make each of `wanted` from what the loop has anyway, if they are few, light and near."""
        graph = self.graph
        start = min((graph.position[op] for op in ops if self.level[op] == level and not op.is_view), default=0)
        since = max((end for end in self.ends if end < start), default=-1)

        def is_missing(value: Value) -> bool:
            op = graph.producer.get(value)
            return op in self.region.placements and op not in ops and not self._is_stored(value)

        def is_cheap(value: Value) -> bool:
            op = graph.producer[value]
            return is_missing(value) and not is_heavy(op) and (op.is_view or graph.position[op] >= since)

        for value in sorted(wanted, key=lambda x: graph.position[graph.producer[x]]):
            recipe = recipe_of(graph, [value], is_cheap)
            if len(recipe.ops) > policy().longest_recipe or any(map(is_missing, recipe.sources)):
                self._store(value)
            else:
                ops.update(recipe.ops)
        return ops
