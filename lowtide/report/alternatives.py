"""A step's peak had it run otherwise: in eager, or under budget="min". Both take time, so they wait to be asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple, TypeVar

from lowtide.compat.dataless import gpu_attention
from lowtide.compat.symbolic import undisturbed
from lowtide.report.holdings import Holdings
from lowtide.report.step import during_the_update, held_in_step, moments_in_step
from lowtide.runtime.recording import Recording
from lowtide.runtime.steps import Run
from lowtide.search.pick import Goal
from lowtide.search.planner import Plan
from lowtide.target.devices import planning_for

T = TypeVar("T")


class Leanest(NamedTuple):
    peak: int
    slowdown: float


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
        return max(peak + held.total(), sum(during_the_update(held, self._holdings)))

    @cached_property
    def leanest(self) -> Leanest | None:
        runs = self._recording.runs
        if not runs:
            return None
        plans = _for_each(runs, _leanest_plan)
        moments = moments_in_step(self._recording, self._holdings, plans)
        seconds = sum(plan.estimate.seconds for plan in plans) / sum(run.plan.before.seconds for run in runs)
        return Leanest(max((moment.total for moment in moments), default=0), seconds)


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
