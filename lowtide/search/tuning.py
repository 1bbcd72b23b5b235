"""The choice of rows for a graph's loops, which trades its peak against its time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lowtide.cost.estimate import Model
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph, Op
from lowtide.graph.layers.runs import copies
from lowtide.graph.sizes import evaluate
from lowtide.policy import policy
from lowtide.proposals import Candidate


class _Choice(NamedTuple):
    seconds: float
    live: int
    rows: int


@dataclass(frozen=True, eq=False)
class Setting:
    candidate: Candidate
    rows: Mapping[Graph, int]  # by the loop's body
    peak: int
    seconds: float

    @property
    def effort(self) -> int:
        return self.candidate.estimate.effort + any(each.rule == "recompute" for each in self.candidate.rewrites)

    def applied_to(self, graph: Graph) -> Graph:
        loops = [op for op in graph.ops if isinstance(op.target, Loop)]
        rows = {op: self.rows.get(op.target.body, op.target.rows) for op in loops}
        changed = {op: [op.but(target=replace(op.target, rows=rows[op]))] for op in loops if rows[op] != op.target.rows}
        return graph.replacing(changed) if changed else graph


def settings(candidate: Candidate, model: Model, most_rows: int | None) -> list[Setting]:
    """For each peak that can be reached, the fastest rows that reach it."""
    estimate = candidate.estimate
    loops = {index: op for index, op in enumerate(estimate.ops) if isinstance(op.target, Loop)}
    floor = max((live for index, live in enumerate(estimate.live) if index not in loops), default=0)
    fixed_seconds = estimate.seconds - sum(estimate.times[index] for index in loops)
    around = {op: estimate.live[index] - estimate.scratch[index] for index, op in loops.items()}
    choices: dict[Op, list[_Choice]] = {}
    for op in sorted(around, key=around.__getitem__, reverse=True):
        choices[op] = sorted(_choices(op, around[op], floor, model, most_rows))
        floor = max(floor, min(choice.live for choice in choices[op]))
    found = {}
    for cap in sorted({floor, *(live for each in choices.values() for _, live, _ in each if live > floor)}):
        picks = {op: next(choice for choice in each if choice.live <= cap) for op, each in choices.items()}
        peak = estimate.held + max([floor, *(live for _, live, _ in picks.values())])
        seconds = fixed_seconds + sum(time * copies(candidate.graph, op) for op, (time, _, _) in picks.items())
        found[peak] = Setting(candidate, {op.target.body: rows for op, (_, _, rows) in picks.items()}, peak, seconds)
    return list(found.values())


def _choices(loop: Op, around: int, floor: int, model: Model, most_rows: int | None) -> Iterator[_Choice]:
    """Fewer and fewer rows, until that lowers no peak and saves no time. `around` are the bytes outside the loop."""
    last = None
    for rows in sorted(_row_counts(loop.target, model, most_rows), reverse=True):
        body, seconds = model.loop(loop, rows)
        if last and last.live <= floor and seconds > last.seconds:
            return
        yield (last := _Choice(seconds, around + body, rows))


def _row_counts(loop: Loop, model: Model, most_rows: int | None) -> set[int]:
    extent, tile = max(1, evaluate(loop.extent, model.sizes)), policy().tile
    counts = [base << shift for shift in range(extent.bit_length()) for base in (2, 3)]
    exact = {-(-extent // min(count, loop.most_shards or count)) for count in counts}
    rows = {size if size < tile else -(-size // tile) * tile for size in exact}
    # Generated code for a single row is a compilation of its own, so no shard should have just one.
    rows = {size + (tile if size >= tile else 1) * (extent % size == 1) for size in rows if size > 1} or {1}
    if most_rows is None:
        return rows
    return {most_rows, *(size for size in rows if size < most_rows)} if isinstance(loop.extent, int) else {most_rows}
