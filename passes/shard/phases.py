"""Divides a region into loops.

If an op reads a value whole, it must be in a later loop than the ops that make that value. Examples are a sum over all
rows, a tangent, and the result of an op outside the region. Between loops, narrow values are stored and wide ones are
computed again.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from lowtide.graph.intrinsics import CUT, FENCE
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import compares_bits
from lowtide.graph.layers.runs import runs_of
from lowtide.graph.order import dependences
from lowtide.passes.shard.region import Region


@dataclass(frozen=True)
class Phase:
    """One loop: its ops, and those of their results that are needed whole afterwards."""

    ops: list[Op]
    stored: list[Value]


def phases_of(region: Region) -> list[Phase]:
    graph, level = region.graph, _levels(region)
    stored: dict[int, set[Value]] = defaultdict(set)

    def store(value: Value) -> None:
        if (op := graph.producer.get(base := graph.base(value))) in region.placements:
            stored[level[op]].add(base)

    for value in _needed_whole(region):
        store(value)
    phases = []
    for number in reversed(range(max(stored, default=-1) + 1)):
        ops, pending = set(), [graph.producer[value] for value in stored[number]]
        while pending:
            if (op := pending.pop()) in ops:
                continue
            ops.add(op)
            for value, split in region.operands(op):
                maker = graph.producer[value] if region.flows(value, split) else None
                if maker and (
                    level[maker] == number or (_repeats(region, value, op) and value not in stored[level[maker]])
                ):
                    pending.append(maker)
                else:
                    store(value)
        if ordered := sorted(ops, key=graph.position.__getitem__):
            phases.append(Phase(ordered, [x for op in ordered for x in op.values if x in stored[number]]))
    return phases[::-1]


def _repeats(region: Region, value: Value, reader: Op) -> bool:
    """Whether a later loop computes `value` again, instead of reading a stored copy."""
    return region.is_wide(value) and not compares_bits(region.graph.producer[value]) and not compares_bits(reader)


def _needed_whole(region: Region) -> list[Value]:
    graph = region.graph
    needed = list(graph.returned)
    for op in graph.ops:
        if op in region.placements:
            needed += [value for value, split in region.operands(op) if not region.flows(value, split)]
        elif not op.is_view:
            needed += op.operands
    return needed


def _levels(region: Region) -> dict[Op, int]:
    """For an op of the region, the first loop that it can be in. For another, how many loops must precede it."""
    graph, needs = region.graph, dependences(region.graph)
    level: dict[Op, int] = {}
    floor = after_all = 0
    stack_of, stack = runs_of(graph).stack_of, None
    for op in graph.ops:
        inside = op in region.placements
        waits = (
            {graph.producer.get(x) for x, split in region.operands(op) if not region.flows(x, split)} if inside else ()
        )
        level[op] = max(
            (level[need] + (need in region.placements and (not inside or need in waits)) for need in needs[op]),
            default=0,
        )
        if op.target is FENCE:
            floor = after_all
        elif op.target is CUT:
            level[op] = max(level[op], after_all)
        elif inside:
            if stack_of.get(op) is not stack:  # one loop cannot serve both a folded body and what is around it
                floor, stack = after_all, stack_of.get(op)
            level[op] = max(level[op], floor)
            after_all = max(after_all, level[op] + 1)
    return level
