"""The report of one step, which may have run several graphs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.remarks import Refusal, Rewrite
from lowtide.report.alternatives import Alternatives, Leanest
from lowtide.report.coverage import coverage
from lowtide.report.holdings import Holdings
from lowtide.report.page import fragment, page
from lowtide.report.step import KINDS, Moment, held_in_step, moments_in_step, tensors_in_step
from lowtide.report.text import text
from lowtide.runtime.job import Job
from lowtide.runtime.optimizers import existing, weights_of
from lowtide.runtime.recording import Recording
from lowtide.runtime.steps import Step
from lowtide.runtime.storages import storages_in
from lowtide.runtime.tensors import LiveTensor
from lowtide.search.planner import Plan


@dataclass(frozen=True)
class ShardLoop:
    """A loop over `extent` rows, in `shards` shards of at most `rows`."""

    extent: int
    rows: int
    shards: int
    source: str


@dataclass(frozen=True, repr=False)
class Report:
    """Peaks are predicted totals in bytes. They include `held`: the weights, state and inputs that the graphs read.

    `budget` is the byte budget, if there is one, and `coverage` says what it and the peaks leave out.
    """

    peak_before: int
    peak_after: int
    held: int
    slowdown: float
    budget: int | None
    coverage: list[str]
    rewrites: list[Rewrite]
    refusals: list[Refusal]
    loops: list[ShardLoop]
    at_peak: list[LiveTensor]
    before: list[Moment]
    after: list[Moment]
    plans: list[Plan]
    _alternatives: Alternatives | None = field(default=None, compare=False)

    @classmethod
    def of(cls, recording: Recording, holdings: Holdings | None = None) -> Report:
        holdings = holdings or Holdings.of([])
        plans = [run.plan for run in recording.runs]
        distinct = list({run.runner: run.plan for run in recording.runs}.values())
        before, after = (moments_in_step(recording, holdings, each) for each in (None, plans))
        held_before, held = (held_in_step(recording, holdings, each).total() for each in (None, plans))
        highest = max(after, key=lambda moment: moment.total, default=None)
        seconds_before = sum(plan.before.seconds for plan in plans)
        return cls(
            peak_before=max((moment.total for moment in before), default=held_before),
            peak_after=highest.total if highest else held,
            held=held,
            slowdown=sum(plan.estimate.seconds for plan in plans) / seconds_before if plans else 1.0,
            budget=recording.budget,
            coverage=list(coverage(recording, holdings)),
            rewrites=[
                *(each for plan in distinct for each in plan.rewrites),
                *dict.fromkeys(each for each in recording.remarks if isinstance(each, Rewrite)),
            ],
            refusals=list(dict.fromkeys([*recording.refusals, *(each for plan in plans for each in plan.refusals)])),
            loops=[loop for plan in distinct for loop in _loops(plan.graph, plan.sizes)],
            at_peak=tensors_in_step(recording, highest) if highest else [],
            before=before,
            after=after,
            plans=plans,
            _alternatives=Alternatives(recording, holdings),
        )

    @classmethod
    def of_training(cls, step: Step, objects: Sequence[Any] = ()) -> Report:
        """`objects` are the modules and tensors that are known to belong to it."""
        recording = Recording.of(step)
        read = {given.storage for given in recording.inputs}
        optimizers = [each for each in list(existing) if not read.isdisjoint(storages_in(weights_of(each)))]
        holdings = Holdings.of([*objects, *optimizers])
        if optimizers and not any(run.is_update for run in step.runs):
            trained = [weight for each in optimizers for weight in weights_of(each) if weight.requires_grad]
            holdings = replace(holdings, job=Job.of(trained))
        return cls.of(recording, holdings)

    def __getstate__(self) -> dict[str, Any]:
        """The alternatives need the compiled code, which cannot be pickled."""
        return {**vars(self), "_alternatives": None}

    @property
    def peak_eager(self) -> int | None:
        """The peak of the same graphs, run op by op. None if one of them cannot run without data."""
        return self._alternatives.in_eager if self._alternatives else None

    @property
    def leanest(self) -> Leanest | None:
        """The `peak` and the `slowdown` under budget="min". Asking for it plans the graphs again."""
        return self._alternatives.leanest if self._alternatives else None

    @property
    def meets_budget(self) -> bool | None:
        """Whether the whole step's peak is within the byte budget. None without one."""
        return None if self.budget is None else self.peak_after <= self.budget

    @property
    def remainder(self) -> int:
        """The part of the step's saving that no rewrite is credited with. It may be negative.

        Each rewrite's `saved` is estimated when it is made, on its own graph, before anything is compiled.
        """
        return self.peak_before - self.peak_after - sum(rewrite.saved for rewrite in self.rewrites)

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        figures = ("peak_eager", "peak_before", "peak_after", "remainder", "held", "slowdown", "budget", "meets_budget")
        records = ("rewrites", "refusals", "loops", "at_peak")
        return {
            **{name: getattr(self, name) for name in figures},
            "leanest": self.leanest and self.leanest._asdict(),
            "graphs": len(self.plans),
            "coverage": list(self.coverage),
            **{name: [asdict(each) for each in getattr(self, name)] for name in records},
            "timeline": {"before": _columns(self.before), "after": _columns(self.after)},
        }

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file and no script. It is also written to `path`, if that is given."""
        html = page(self)
        if path is not None:
            Path(path).write_text(html, encoding="utf-8")
        return html

    def _repr_html_(self) -> str:
        return fragment(self)

    def __repr__(self) -> str:
        return text(self)


def _loops(graph: Graph, sizes: Sizes) -> Iterator[ShardLoop]:
    for op in graph.ops:
        if isinstance(loop := op.target, Loop):
            extent = int(evaluate(loop.extent, sizes))
            rows = loop.rows_in(extent)
            yield ShardLoop(extent, rows, loop.shards(rows, sizes), op.origin.source)
            yield from _loops(loop.body, {**sizes, **loop.shard_sizes(rows, sizes)})


def _columns(moments: list[Moment]) -> dict[str, list[float]]:
    live: dict[str, list[float]] = {kind: [each.live[at] for each in moments] for at, kind in enumerate(KINDS)}
    return {"seconds": [moment.seconds for moment in moments], **live}
