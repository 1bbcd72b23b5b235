"""A step's peak had it run otherwise: in eager, or under other budgets. Each waits to be asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from lowtide.compat.dataless import gpu_attention
from lowtide.compat.symbolic import undisturbed
from lowtide.cost.estimate import Estimate, Model
from lowtide.graph.intrinsics import surroundings_of
from lowtide.passes.backward.surroundings import surrounded
from lowtide.remarks import Rewrite
from lowtide.report.holdings import Holdings
from lowtide.report.step import Moment, during_the_update, held_in_step, moments_in_step, outside_graphs
from lowtide.runtime.recording import Recording
from lowtide.runtime.steps import Run
from lowtide.search.pick import Goal
from lowtide.search.planner import Plan
from lowtide.target.devices import planning_for

T = TypeVar("T")

# The frontier that is shown: its most points, their least ratio of peaks, and their most time.
_MOST_POINTS, _APART, _SLOWEST = 10, 1.03, 4


class Leanest(NamedTuple):
    peak: int
    slowdown: float


class Point(NamedTuple):
    """A plan that a budget could pick: the step's `peak` with it, its time, and the `rules` that save memory in it."""

    peak: int
    slowdown: float
    rules: tuple[str, ...]
    is_chosen: bool = False


class Alternatives:
    def __init__(self, recording: Recording, holdings: Holdings) -> None:
        self._recording, self._holdings = recording, holdings

    @cached_property
    def in_eager(self) -> int | None:
        """None if no graph ran, or if one needs data to run."""
        runs = self._recording.runs
        needs = [need for need in _for_each(runs, lambda run: run.program.in_eager.need(run.sizes)) if need]
        if not runs or len(needs) < len(runs):
            return None
        # Several calls of a model add into one set of gradients.
        weights = [
            {each.storage: each.lasting for each in run.inputs if each.is_weight and each.requires_grad}
            if need.gradients
            else {}
            for run, need in zip(runs, needs, strict=True)
        ]
        peak = saved = 0
        for at, need in enumerate(needs):
            later = sum({key: nbytes for each in weights[at + 1 :] for key, nbytes in each.items()}.values())
            peak = max(peak, saved + need.forward, saved + later + need.backward)
            saved += need.saved
        held = held_in_step(self._recording, self._holdings, None)
        outside = outside_graphs(self._recording, self._holdings)
        update = during_the_update(held, self._holdings, outside[0])
        return max(peak + held.total() + max(outside), sum(update))

    def frontier(self, moments: Sequence[Moment]) -> list[Point]:
        """Of the graph that needs the most, with the others' plans as they are. `moments` are those of the step."""
        runs = self._recording.runs
        if not runs:
            return []
        main = max(runs, key=lambda run: run.plan.before.working)
        own = {at for at, run in enumerate(runs) if run.program is main.program}
        floor = max((moment.total for moment in moments if moment.run not in own), default=0)
        peak = max(moment.total for moment in moments if moment.run in own)
        (settings,) = _for_each([main], lambda run: run.program.frontier(run.sizes))
        before, after = sum(run.plan.before.seconds for run in runs), sum(run.plan.estimate.seconds for run in runs)
        plan, around = main.plan, peak - _among_its_calls(main).working

        def point(working: int, seconds: float, rewrites: Iterable[Rewrite]) -> Point:
            rules = {each.rule for each in rewrites if each.saved > 0}
            added = len(own) * (seconds - plan.estimate.seconds)
            return Point(max(floor, around + working), (after + added) / before, tuple(sorted(rules)))

        chosen = point(peak - around, plan.estimate.seconds, plan.rewrites)
        others = (point(each.working, each.seconds, each.candidate.rewrites) for each in settings)
        return _spread([each for each in others if each.slowdown <= _SLOWEST], chosen._replace(is_chosen=True))

    @cached_property
    def leanest(self) -> Leanest | None:
        runs = self._recording.runs
        if not runs:
            return None
        plans = _for_each(runs, _leanest_plan)
        moments = moments_in_step(self._recording, self._holdings, plans)
        seconds = sum(plan.estimate.seconds for plan in plans) / sum(run.plan.before.seconds for run in runs)
        return Leanest(max((moment.total for moment in moments), default=0), seconds)


def _among_its_calls(run: Run) -> Estimate:
    """As the search counts it: with what the graph's other calls, one for each layer, have saved."""
    if (calls := run.program.calls) == 1:
        return run.plan.estimate
    graph = surrounded(run.plan.graph, replace(surroundings_of(run.plan.graph), calls=calls))
    with undisturbed(), planning_for(run.target):
        return Model(run.plan.executor, run.plan.sizes).estimate(graph)


def _spread(points: Sequence[Point], chosen: Point) -> list[Point]:
    """The highest first. Each is clearly lower than the one before, and none is just another guess at `chosen`."""
    peaks = [each.peak for each in (*points, chosen)]
    step, kept = max(_APART, (max(peaks) / max(1, min(peaks))) ** (1 / _MOST_POINTS)), list[Point]()
    for point in points:
        is_apart = point.peak * step < chosen.peak or (
            point.peak > chosen.peak * step and point.slowdown < chosen.slowdown
        )
        if is_apart and (not kept or point.peak * step < kept[-1].peak):
            kept.append(point)
    return sorted([*kept, chosen], key=lambda point: -point.peak)


def _leanest_plan(run: Run) -> Plan:
    return run.plan if run.is_leanest else run.counted(run.program.forecast(Goal("min"), run.sizes))


def _for_each(runs: Sequence[Run], find: Callable[[Run], T]) -> list[T]:
    """Equal calls are asked once, and for the device that they were planned for."""
    found: dict[object, T] = {}
    keys = [(run.program, *run.sizes.values()) for run in runs]
    for key, run in zip(keys, runs, strict=True):
        if key not in found:
            with undisturbed(), planning_for(run.target), ExitStack() as stack:
                if not run.target.is_cpu:
                    stack.enter_context(gpu_attention())
                found[key] = find(run)
    return [found[key] for key in keys]
