"""The choice of rows for a graph's loops, which trades its peak against its time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lowtide.cost.estimate import Model
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_product
from lowtide.graph.layers.runs import copies
from lowtide.graph.sizes import evaluate
from lowtide.graph.tiles import Tiles
from lowtide.policy import policy
from lowtide.proposals import Candidate
from lowtide.target.kernels import THIN_ROWS


class Form(NamedTuple):
    """One way to run a loop over the parts of a batch: the samples in a part, and a plan for the body at that size."""

    rows: int
    plan: Setting

    @property
    def working(self) -> int:
        return self.plan.working


class _Choice(NamedTuple):
    seconds: float
    live: int
    rows: int
    form: Form | None = None


@dataclass(frozen=True, eq=False)
class Setting:
    candidate: Candidate
    choices: Mapping[Value, _Choice]  # by the loop's first result, which outlasts rewrites of the loop
    peak: int
    seconds: float

    @property
    def working(self) -> int:
        return self.peak - self.candidate.estimate.held

    @property
    def rules(self) -> set[str]:
        return {rewrite.rule for rewrite in self.candidate.rewrites}

    @property
    def is_in_parts(self) -> bool:
        """Whether the batch's parts are outside the layers."""
        return any(choice.form for choice in self.choices.values())

    @cached_property
    def compilations(self) -> int:
        inner = sum(each.form.plan.compilations for each in self.choices.values() if each.form)
        return self.candidate.estimate.compilations + inner + ("recompute" in self.rules)

    @cached_property
    def graph(self) -> Graph:
        return self.applied_to(self.candidate.graph)

    def applied_to(self, graph: Graph) -> Graph:
        changed = {}
        for op in graph.ops:
            if isinstance(loop := op.target, Loop) and (choice := self.choices.get(op.result)):
                body = choice.form.plan.graph if choice.form else loop.body
                if choice.rows != loop.rows or body is not loop.body:
                    changed[op] = [op.but(target=replace(loop, rows=choice.rows, body=body))]
        return graph.replacing(changed) if changed else graph


def settings(
    candidate: Candidate, model: Model, most_rows: int | None, forms: Mapping[Graph, Sequence[Form]]
) -> list[Setting]:
    """For each peak that can be reached, the fastest rows that reach it. `forms` has what may replace a loop's body."""
    estimate = candidate.estimate
    loops = {index: op for index, op in enumerate(estimate.ops) if isinstance(op.target, Loop)}
    floor = max((live for index, live in enumerate(estimate.live) if index not in loops), default=0)
    fixed_seconds = estimate.seconds - sum(estimate.times[index] for index in loops)
    around = {op: estimate.live[index] - estimate.scratch[index] for index, op in loops.items()}
    choices: dict[Op, list[_Choice]] = {}
    for op in sorted(around, key=around.__getitem__, reverse=True):
        found: Iterable[_Choice]
        if given := forms.get(op.target.body):
            found = (
                _Choice(model.looping(op, x.rows, x.plan.seconds), around[op] + x.working, x.rows, x) for x in given
            )
        else:
            found = _choices(op, around[op], floor, model, most_rows)
        choices[op] = sorted(found, key=lambda choice: choice[:3])
        floor = max(floor, min(choice.live for choice in choices[op]))
    by_peak = {}
    for cap in sorted({floor, *(choice.live for each in choices.values() for choice in each if choice.live > floor)}):
        picks = {op: next(choice for choice in each if choice.live <= cap) for op, each in choices.items()}
        peak = estimate.held + max([floor, *(pick.live for pick in picks.values())])
        seconds = fixed_seconds + sum(pick.seconds * copies(candidate.graph, op) for op, pick in picks.items())
        by_peak[peak] = Setting(candidate, {op.result: pick for op, pick in picks.items()}, peak, seconds)
    return list(by_peak.values())


def _choices(loop: Op, around: int, floor: int, model: Model, most_rows: int | None) -> Iterator[_Choice]:
    """Fewer and fewer rows, until that lowers no peak and saves no time. `around` are the bytes outside the loop."""
    last = None
    for rows in sorted(row_counts(loop.target, model, most_rows), reverse=True):
        body, seconds = model.loop(loop, rows)
        if last and last.live <= floor and seconds > last.seconds:
            return
        yield (last := _Choice(seconds, around + body, rows))


def row_counts(loop: Loop, model: Model, most_rows: int | None) -> set[int]:
    extent, tile = max(1, evaluate(loop.extent, model.sizes)), policy().tile
    counts = [base << shift for shift in range(extent.bit_length()) for base in (2, 3)]
    exact = {-(-extent // min(count, loop.most_shards or count)) for count in counts}
    if isinstance(loop, Tiles) and model.footprint and model.executor == "inductor":  # each size is a compilation
        return {loop.rows}
    if isinstance(loop, Tiles):  # the count is for each axis, so it goes up in smaller steps
        return {-(-extent // count) for count in (*counts, 5, 7, 10)}
    rows = {size if size < tile else -(-size // tile) * tile for size in exact}
    # Generated code for a single row is a compilation of its own, so no shard should have just one.
    rows = {size + (tile if size >= tile else 1) * (extent % size == 1) for size in rows if size > 1}
    if not loop.is_batch and _has_matmul_of_its_rows(loop):  # a thinner one would round more than eager's
        rows = {size for size in rows if size >= THIN_ROWS} or rows
    rows |= {1} if loop.is_batch or not rows else set()
    if most_rows is None:
        return rows
    return {most_rows, *(size for size in rows if size < most_rows)} if isinstance(loop.extent, int) else {most_rows}


def _has_matmul_of_its_rows(loop: Loop) -> bool:
    return any(is_product(op) and loop.symbol in op.result.shape[-2:] for op in loop.body.ops)
