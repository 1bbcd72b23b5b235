"""Divides a batch's ops into loops, and decides what a later loop computes again and what it reads from a stored copy.

Around a loss that couples the batch this gives gradient caching: one loop stores the embeddings, the loss takes them
whole, and a second loop repeats each part's forward before its backward.
"""

from __future__ import annotations

from collections import defaultdict

from networkx.utils import UnionFind

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import compares_bits, is_heavy
from lowtide.passes.loops.batch.axes import Unsplit
from lowtide.passes.loops.batch.region import Batch
from lowtide.passes.loops.region import Phase
from lowtide.policy import policy


def phases_of(batch: Batch) -> list[Phase]:
    """The loops that are worth making. The ops of any other are taken out of `batch`, and run whole."""
    while True:
        division = _Division(batch)
        phases = division.phases()
        gains = {level: gain_of(batch, phase) for level, phase in phases.items()}
        least = policy().loop_worthwhile * max(gains.values(), default=0)
        unfit = [op for op in batch.placements if gains.get(division.level[op], least + 1) <= least]
        stored = (value for phase in phases.values() for value in phase.stored)
        unfit += [batch.graph.producer[value] for value in stored if batch.splits[value] is Unsplit.PRIVATE]
        if not unfit:
            return list(phases.values())
        batch.remove(unfit)


def gain_of(batch: Batch, phase: Phase) -> int:
    """The bytes of the wide tensors that exist only in parts."""
    made = {value for op in phase.ops if not op.is_view for value in op.values}.difference(phase.stored)
    return sum(map(batch.graph.nbytes, filter(batch.is_wide, made)))


def by_towers(batch: Batch, phase: Phase) -> list[Phase]:
    """A loop for each set of ops that shares no part of a tensor with the others, if their own sums cost little."""
    graph, linked = batch.graph, UnionFind(phase.ops)
    for op in phase.ops:
        linked.union(
            op,
            *(
                graph.producer[x]
                for x, axis in batch.operands(op)
                if batch.flows(x, axis) and graph.producer[x] in linked.parents
            ),
        )
    towers: dict[Op, Phase] = defaultdict(lambda: Phase([], []))
    for op in phase.ops:
        towers[linked[op]].ops.append(op)
        towers[linked[op]].stored.extend(value for value in op.values if value in phase.stored)
    sums = sum(graph.nbytes(value) for value in phase.stored if batch.splits[value] is Unsplit.SUMMED)
    gain, gains = gain_of(batch, phase), [gain_of(batch, each) for each in towers.values()]
    is_worth = len(towers) <= policy().most_towers and min(gains) >= policy().loop_worthwhile * gain
    return list(towers.values()) if is_worth and sums * batch.samples < policy().tower_sums * gain else [phase]


class _Division:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.graph, self.level = batch, batch.graph, batch.levels()
        self.stored: dict[int, set[Value]] = defaultdict(set)
        self.ends = [index for index, op in enumerate(self.graph.ops) if batch.ends_loops(op)]
        needed = batch.needed_whole()
        if batch.by_layer:
            self._delay_what_grows(set(map(self.graph.base, needed)))
        for value in needed:
            self._store(value)

    def phases(self) -> dict[int, Phase]:
        phases = {}
        for level in reversed(range(max(self.stored, default=-1) + 1)):
            if ops := sorted(self._ops_of(level), key=self.graph.position.__getitem__):
                phases[level] = Phase(ops, [value for op in ops for value in op.values if value in self.stored[level]])
        return dict(reversed(phases.items()))

    def _delay_what_grows(self, needed: set[Value]) -> None:
        """An op whose result only a later loop reads moves there, if its operands are less to store."""
        batch, graph = self.batch, self.graph
        level, readers = self.level, defaultdict[Value, list[Op]](list)
        for op in (op for op in reversed(graph.ops) if op in batch.placements and not op.is_view):
            sources = {graph.base(value) for value, axis in batch.operands(op) if batch.flows(value, axis)}
            own = [x for x in sources - needed if x in batch.splits and level[graph.producer[x]] == level[op]]
            grows = needed.isdisjoint(op.values) and sum(map(graph.nbytes, own)) < sum(map(graph.nbytes, op.values))
            first = min((reader for x in op.values for reader in readers[x]), key=level.__getitem__, default=None)
            if first and grows and not any(graph.position[op] < end < graph.position[first] for end in self.ends):
                level[op] = level[first]
            for value in sources:
                readers[value].append(op)
        for view in (op for op in batch.placements if op.is_view and graph.base(op.result) in batch.splits):
            level[view] = max(level[view], level[graph.producer[graph.base(view.result)]])

    def _store(self, value: Value) -> None:
        if (op := self.graph.producer.get(base := self.graph.base(value))) in self.batch.placements:
            self.stored[self.level[op]].add(base)

    def _is_stored(self, value: Value) -> bool:
        return value in self.stored[self.level[self.graph.producer[value]]]

    def _ops_of(self, level: int) -> set[Op]:
        """An earlier loop's wide values are computed again, with all that they need. One layer's loops store them."""
        batch, ops, undecided = self.batch, set[Op](), list[Value]()
        makers = sorted({self.graph.producer[x] for x in self.stored[level]}, key=self.graph.position.__getitem__)
        pending, seen = [(op, False) for op in makers], set[tuple[Op, bool]]()
        while pending:
            if (entry := pending.pop()) in seen:
                continue
            seen.add(entry)
            op, is_repeated = entry
            ops.add(op)
            for value, axis in batch.operands(op):
                if not batch.flows(value, axis):
                    self._store(value)
                    continue
                maker = self.graph.producer[value]
                if self.level[maker] == level or maker.is_view or axis is None:
                    pending.append((maker, is_repeated))
                elif not batch.by_layer and (
                    compares_bits(op) or ((is_repeated or batch.is_wide(value)) and not self._is_stored(value))
                ):
                    pending.append((maker, True))
                else:
                    undecided.append(value)
        is_exact = any(map(compares_bits, ops))
        start = min((self.graph.position[op] for op in ops if self.level[op] == level and not op.is_view), default=0)
        since = max((end for end in self.ends if end < start), default=-1)
        for value in sorted(undecided, key=lambda x: self.graph.position[self.graph.producer[x]]):
            recipe = None if is_exact and batch.by_layer else self._cheap_recipe(value, ops, since)
            if recipe is None:
                self._store(value)
            else:
                ops |= recipe
        return ops

    def _cheap_recipe(self, value: Value, present: set[Op], since: int) -> set[Op] | None:
        """The ops that would make `value` from what the loop has anyway. None if one is heavy, or before `since`."""
        batch, recipe, pending = self.batch, set[Op](), [value]
        while pending:
            op = self.graph.producer[value := pending.pop()]
            if op in present or op in recipe or self._is_stored(value):
                continue
            is_far = self.graph.position[op] < since or len(recipe) > policy().longest_recipe
            if is_heavy(op) or (is_far and not op.is_view):
                return None
            recipe.add(op)
            pending += (operand for operand, axis in batch.operands(op) if batch.flows(operand, axis))
        return recipe
