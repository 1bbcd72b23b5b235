"""The report of one step, which may have run several graphs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lowtide.capture.module import applied
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.graph.transfers import starts_in
from lowtide.hosting import homes
from lowtide.remarks import Refusal, Rewrite
from lowtide.report.alternatives import Alternatives, Leanest, Point
from lowtide.report.around import around_the_graphs
from lowtide.report.coverage import coverage
from lowtide.report.hints import with_a_hint
from lowtide.report.holdings import Holdings
from lowtide.report.page import fragment, page
from lowtide.report.step import KINDS, Moment, held_in_step, moments_in_step, tensors_in_step
from lowtide.report.text import text
from lowtide.runtime.job import Job
from lowtide.runtime.optimizers import existing, weights_of
from lowtide.runtime.recording import Recording
from lowtide.runtime.steps import Step
from lowtide.runtime.storages import identities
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

    `budget` is the byte budget, if there is one, and `coverage` says what it and the peaks leave out. `host` is the
    bytes that wait in the host's memory or in files.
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
    host: int = 0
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
        peak_before = max((moment.total for moment in before), default=held_before)
        peak_after = highest.total if highest else held
        rewrites = [each for plan in distinct for each in plan.rewrites]
        rewrites += dict.fromkeys(each for each in recording.remarks if isinstance(each, Rewrite))
        refusals = [*recording.refusals, *(each for plan in plans for each in plan.refusals)]
        at_peak = [*tensors_in_step(recording, highest), *around_the_graphs(recording, highest)] if highest else []
        return cls(
            peak_before=peak_before,
            peak_after=peak_after,
            held=held,
            slowdown=sum(plan.estimate.seconds for plan in plans) / seconds_before if plans else 1.0,
            budget=recording.budget,
            coverage=list(coverage(recording, holdings)),
            rewrites=_credited(rewrites, peak_before - peak_after),
            refusals=list(dict.fromkeys(map(with_a_hint, refusals))),
            loops=[loop for plan in distinct for loop in _loops(plan.graph, plan.sizes)],
            at_peak=sorted((each for each in at_peak if each.nbytes), key=lambda each: -each.nbytes),
            before=before,
            after=after,
            plans=plans,
            host=sum(homes.taken.values()) if any(starts_in(plan.graph) for plan in distinct) or holdings.hosts else 0,
            _alternatives=Alternatives(recording, holdings),
        )

    @classmethod
    def of_training(cls, step: Step, objects: Sequence[Any] = ()) -> Report:
        """`objects` are the modules and tensors that are known to belong to it."""
        recording = Recording.of(step)
        optimizers = optimizers_of(recording)
        holdings = Holdings.of([*objects, *_weights_of_models(recording), *optimizers])
        if optimizers and not any(run.is_update for run in step.runs):
            trained = [weight for each in optimizers for weight in weights_of(each) if weight.requires_grad]
            holdings = replace(holdings, job=Job.of(trained))
        return cls.of(recording, holdings)

    def __getstate__(self) -> dict[str, Any]:
        """The alternatives need the compiled code, which cannot be pickled."""
        return {**vars(self), "_alternatives": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Stored moments may lack the last of `KINDS`."""
        for name in ("before", "after"):
            state[name] = [each._replace(live=(*each.live, 0)[: len(KINDS)]) for each in state[name]]
        vars(self).update(state)

    @cached_property
    def frontier(self) -> list[Point]:
        """The plans that other budgets would pick, the highest peak first. Asking may search the graphs again."""
        return self._alternatives.frontier(self.after) if self._alternatives else []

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
        """The part of the step's saving that no rewrite is credited with."""
        return max(0, self.peak_before - self.peak_after - sum(rewrite.saved for rewrite in self.rewrites))

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        figures = ("peak_eager", "peak_before", "peak_after", "remainder", "held", "slowdown", "budget", "meets_budget")
        records = ("rewrites", "refusals", "loops", "at_peak")
        return {
            **{name: getattr(self, name) for name in figures},
            "leanest": self.leanest and self.leanest._asdict(),
            "host": self.host,
            "frontier": [each._asdict() | {"rules": list(each.rules)} for each in self.frontier],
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


def optimizers_of(recording: Recording) -> list[Optimizer]:
    own = {given.storage for given in recording.inputs}.union(identities(_weights_of_models(recording)))
    return [each for each in list(existing) if not own.isdisjoint(identities(weights_of(each)))]


def _weights_of_models(recording: Recording) -> list[Tensor]:
    """All of each model that the step reads. Layers that run as written, as in a checkpoint, are in no graph."""
    read, models = {given.storage for given in recording.inputs}, [list(each.parameters()) for each in list(applied)]
    return [weight for weights in models if not read.isdisjoint(identities(weights)) for weight in weights]


def _credited(rewrites: Sequence[Rewrite], saving: int) -> list[Rewrite]:
    """Each was estimated on its own graph. Where the step saves less, as if its update is the peak, they share that."""
    claimed = sum(max(0, each.saved) for each in rewrites)
    share = min(1, max(0, saving) / max(1, claimed))
    return [replace(each, saved=int(share * max(0, each.saved))) for each in rewrites]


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
