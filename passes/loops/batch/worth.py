"""Which loops over a batch are worth making."""

from __future__ import annotations

from collections import defaultdict

from networkx.utils import UnionFind

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_pointwise, is_widening
from lowtide.passes.loops.batch.region import Batch
from lowtide.passes.loops.phases import Division
from lowtide.passes.loops.region import Phase
from lowtide.policy import policy


def worthwhile_phases(batch: Batch) -> list[Phase]:
    """The loops that are worth making. The ops of any other are taken out of `batch`, and run whole."""
    while True:
        division = Division(batch)
        phases = division.phases()
        gains = {level: gain_of(batch, phase) for level, phase in phases.items()}
        least = policy().loop_worthwhile * max(gains.values(), default=0)
        unfit = [op for op in batch.placements if gains.get(division.level[op], least + 1) <= least]
        stored = [value for phase in phases.values() for value in phase.stored]
        unfit += [batch.graph.producer[value] for value in stored if value in batch.private]
        unfit += [op for value in stored if value in batch.tilings for op in _since_widening(batch, value)]
        if not unfit:
            return list(phases.values())
        batch.remove(unfit)


def _since_widening(batch: Batch, stored: Value) -> list[Op]:
    """The pointwise ops that lead from a widening cast to `stored`. Left to its reader, they halve what is stored."""
    graph, ops = batch.graph, [batch.graph.producer[stored]]
    if any(reader in batch.placements for reader in graph.users[stored]):
        return []
    while not is_widening(ops[-1]):
        wide = [value for value in ops[-1].operands if value in batch.tilings and value.numel == stored.numel]
        if not is_pointwise(ops[-1]) or len(wide) != 1 or len(graph.users[wide[0]]) != 1:
            return []
        ops.append(graph.producer[wide[0]])
    return ops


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
                for x, tiling in batch.operands(op)
                if batch.flows(x, tiling) and graph.producer[x] in linked.parents
            ),
        )
    towers: dict[Op, Phase] = defaultdict(lambda: Phase([], []))
    for op in phase.ops:
        towers[linked[op]].ops.append(op)
        towers[linked[op]].stored.extend(value for value in op.values if value in phase.stored)
    sums = sum(graph.nbytes(value) for value in phase.stored if value in batch.combiners)
    gain, gains = gain_of(batch, phase), [gain_of(batch, each) for each in towers.values()]
    is_worth = len(towers) <= policy().most_towers and min(gains) >= policy().loop_worthwhile * gain
    return list(towers.values()) if is_worth and sums * batch.samples < policy().tower_sums * gain else [phase]
