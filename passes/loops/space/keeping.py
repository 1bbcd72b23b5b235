"""Decides which values pass from loop to loop as whole tensors, and which a later loop computes again on its tiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from lowtide.cost.estimate import Model
from lowtide.cost.timing import arithmetic_seconds
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import compares_bits, is_inlinable, is_widening
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.space.region import Space
from lowtide.policy import policy
from lowtide.target.machines import machine_for


class Keeping:
    """At first every value that two loops need is kept by the first. `drop` trades some of them for time.

    Loops are known by their levels. `added` is the seconds that repeating takes, without the halos.
    """

    def __init__(self, space: Space, model: Model) -> None:
        self._space, self._graph, self._model, self.added = space, space.graph, model, 0.0
        graph, level = space.graph, space.levels()
        # Both sides of a comparison are kept, since another tile might round them otherwise.
        compared = [value for op in graph.ops if compares_bits(op) for value in op.operands]
        needed = map(graph.base, (*space.needed_whole(), *compared))
        self.whole = {value for value in needed if graph.producer.get(value) in space.stencils}
        self._ops = [op for op in graph.ops if op in space.stencils]
        self._runs: dict[Op, set[int]] = {}
        self._uses: dict[Value, set[int]] = defaultdict(set)
        self._kept = set(self.whole)
        for op in reversed(self._ops):
            # A copy of a slice is made as early as it can be, so that the rest of its source need not be kept.
            is_early = op.name == "clone" and graph.nbytes(graph.base(op.args[0])) > graph.nbytes(op.result)
            for value in op.values if is_early else self.whole.intersection(op.values):
                self._uses[value].add(level[op])
            uses = [self._uses[value] for value in op.values if self._uses[value]]
            is_free = op.is_view or (is_widening(op) and op.result not in self.whole)
            self._runs[op] = set().union(*uses) if is_free else set(map(min, uses))
            self._kept.update(value for value in op.values if len(self._uses[value]) > 1 and not is_free)
            for value in op.operands:
                self._uses[value] |= self._runs[op]
        self._last_whole = {
            graph.base(value): level[op] for op in graph.ops if op not in space.stencils for value in op.operands
        }

    def drop(self, seconds_per_byte: float) -> bool:
        """Repeat the values for which that costs no more than this. Returns whether there were any."""
        before = len(self._kept)
        for value in (x for op in self._ops for x in op.values if x in self._kept and x not in self.whole):
            ops, sources = self._recipe(value)
            first, *later = sorted(self._uses[value])
            nbytes, span = self._graph.nbytes(value), later[-1] - first + 1
            longer = sum(self._graph.nbytes(x) * max(0, later[-1] - self._last(x)) for x in sources)
            seconds = sum(self._seconds(op) * len(set(later) - self._runs[op]) for op in ops)
            stored = (1 + len(later)) * nbytes / machine_for(value.device).bandwidth
            pays = (saved := nbytes - longer / span) > 0 and seconds - stored <= seconds_per_byte * saved
            if pays and self._has_a_short_halo(value, ops):
                self._kept.remove(value)
                self.added += seconds
                for op in ops:
                    self._runs[op].update(later)
                for source in sources:
                    self._uses[source].update(later)
        return len(self._kept) < before

    @property
    def peak(self) -> int:
        """The most bytes that are kept at a time."""
        changes: dict[int, int] = defaultdict(int)
        for value in self._kept:
            changes[min(self._uses[value])] += self._graph.nbytes(value)
            changes[self._last(value) + 1] -= self._graph.nbytes(value)
        return max(accumulate(changes[level] for level in sorted(changes)), default=0)

    def phases(self) -> Iterator[Phase]:
        stored: dict[int, list[Value]] = defaultdict(list)
        for value in (x for op in self._ops for x in op.values if x in self._kept):
            stored[min(self._uses[value])].append(value)
        for level in sorted(stored):
            yield Phase([op for op in self._ops if level in self._runs[op]], stored[level])

    def _recipe(self, value: Value) -> tuple[set[Op], set[Value]]:
        """The ops that make it from what is kept, and the tensors that they read. The graph's inputs cost nothing."""
        graph, ops, sources, pending = self._graph, set[Op](), set[Value](), [self._graph.producer[value]]
        while pending:
            if (op := pending.pop()) not in ops:
                ops.add(op)
                for operand, grid in self._space.operands(op):
                    if self._space.flows(operand, grid) and operand not in self._kept:
                        pending.append(graph.producer[operand])
                    elif graph.base(operand) in graph.producer:
                        sources.add(graph.base(operand))
        return ops, sources

    def _has_a_short_halo(self, value: Value, recipe: set[Op]) -> bool:
        """Whether that holds for the chains through `value`, which end at the next values that are kept."""
        graph, ops, pending = self._graph, set(recipe), [value]
        while pending:
            for op in graph.users[pending.pop()]:
                if op not in ops and len(self._runs.get(op, ())) > 1:
                    ops.add(op)
                    pending += (each for each in op.values if each not in self._kept)
        return max(self._space.depths(sorted(ops, key=graph.position.__getitem__))) <= policy().most_halo

    def _last(self, value: Value) -> int:
        return max((*self._uses[value], self._last_whole.get(value, 0)))

    def _seconds(self, op: Op) -> float:
        is_fused = self._model.executor == "inductor" and is_inlinable(op)
        return arithmetic_seconds(op, self._graph.sizes) if is_fused else self._model.costs.seconds_alone(op)
