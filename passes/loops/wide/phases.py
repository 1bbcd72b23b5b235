"""Divides a region into loops.

If an op reads a value whole, it must be in a later loop than the ops that make that value. Examples are a sum over all
rows, a tangent, and the result of an op outside the region. Between loops, narrow values are stored and wide ones are
computed again.
"""

from __future__ import annotations

from collections import defaultdict

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import compares_bits
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.wide.region import Region


def phases_of(region: Region) -> list[Phase]:
    graph, level = region.graph, region.levels()
    stored: dict[int, set[Value]] = defaultdict(set)

    def store(value: Value) -> None:
        if (op := graph.producer.get(base := graph.base(value))) in region.placements:
            stored[level[op]].add(base)

    for value in region.needed_whole():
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
    is_large = region.is_wide(value) or (region.is_followed(value) and value not in region.from_wide)
    return is_large and not compares_bits(region.graph.producer[value]) and not compares_bits(reader)
