"""A job under `apply_passes(model)`: it is planned as in training, and its plan is then weighed at other sizes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from lowtide.api import apply_passes
from lowtide.compat.dynamo import expect_to_change
from lowtide.compat.symbolic import undisturbed
from lowtide.graph.ir import leaves
from lowtide.graph.transfers import NEW_HOME
from lowtide.hosting import choices
from lowtide.policy import policy
from lowtide.report.holdings import Holdings
from lowtide.report.report import Report
from lowtide.runtime import optimizers
from lowtide.runtime.job import Job
from lowtide.runtime.placement import KIND_NAMES, kinds_to_move
from lowtide.runtime.recording import Recording
from lowtide.runtime.steps import Run, training_steps
from lowtide.search.pick import Goal
from lowtide.sizing.answer import Need
from lowtide.sizing.training import Training

_MOST_DOUBLINGS = 24


class Compiled(NamedTuple):
    need: Need
    hosted: tuple[str, ...]
    largest_batch: int | None
    largest_length: int | None


def with_lowtide(training: Training, job: Job, usable: int) -> Compiled:
    """As in a real job, kinds of tensor go to the host by counting, and then one more whenever no plan fits."""
    weights = list(training.model.parameters())
    frozen = sum(each.nbytes for each in weights if not each.requires_grad)
    sizes = {"frozen": frozen, "optimizer": job.state, "gradients": job.gradients, "weights": job.gradients}
    largest, total = max(each.nbytes for each in weights), sum(sizes.values())
    sizes = {kind: nbytes for kind, nbytes in sizes.items() if nbytes - 2 * largest >= policy().least_moved_bytes}
    for count in range(len(kinds_to_move(sizes, total, usable, largest)), len(sizes) + 1):
        found = _planned(training, job, dict(list(sizes.items())[:count]), usable)
        if found.need.peak <= usable:
            break
    return found


def _planned(training: Training, job: Job, hosted: Mapping[str, int], usable: int) -> Compiled:
    with training.running(with_state="optimizer" not in hosted) as (twin, optimizer):
        apply_passes(twin.model, executor="inductor", quiet=True)
        _choose(twin, hosted)
        if "optimizer" in hosted:
            optimizers.offloaded.add(optimizer)
        for weight in twin.weights if twin.accumulation > 1 else ():
            weight.grad = weight.new_empty(weight.shape)
        first, dim = _changing(twin)
        twin.batch()
        if not (steps := training_steps()) or not steps[0].runs or steps[0].runs[0].has_data:
            raise ValueError("no part of this module could be compiled; lowtide.explain(model, ...) says why")
        recording, on_card = Recording.of(steps[0]), Job.of(twin.weights)
        on_card = on_card._replace(temporaries=0) if "optimizer" in hosted else on_card
        holdings = replace(Holdings.of([*twin.model.modules(), *twin.weights, optimizer]), job=on_card)
        report = Report.of(recording, holdings)
        peak = report.peak_after + twin.workspaces
        most = (
            _largest(recording.runs, report, usable - twin.workspaces, first.shape[dim]) if first is not None else None
        )
        linked = sum(nbytes for kind, nbytes in hosted.items() if kind != "frozen")
        seconds = twin.accumulation * sum(plan.estimate.seconds for plan in report.plans)
        homes = [
            op for plan in report.plans for op in plan.graph.ops if op.target is NEW_HOME and not op.kwargs["lasts"]
        ]
        host = sum(hosted.values()) + sum(op.result.nbytes(report.plans[0].sizes) for op in homes)
        if "frozen" in hosted:  # those that fit beside the plan stay on the card
            peak = max(peak, min(peak + hosted["frozen"], int((1 - policy().unkept_share) * usable)))
        need, names = Need(peak, host, seconds + twin.update_seconds(job, linked)), map(KIND_NAMES.__getitem__, hosted)
        if first is None or most is None or dim == 0:
            return Compiled(need, tuple(names), most, None)
        # More samples take no more than as many more tokens do.
        return Compiled(need, tuple(names), len(first) * most // first.shape[dim], most)


def _choose(twin: Training, hosted: Mapping[str, int]) -> None:
    large = [each for each in twin.model.parameters() if each.dim() > 1 and each.numel() >= policy().fewest_hosted]
    choices.choose((x for x in large if ("weights" if x.requires_grad else "frozen") in hosted), "weights")
    choices.choose((x for x in large if x.requires_grad and "gradients" in hosted), "gradients")
    choices.choose(large if hosted else (), "activations")


def _changing(twin: Training) -> tuple[Tensor | None, int]:
    """The first input, and the one dimension that is traced as a symbol: the length of tokens, or else the batch."""
    given = [each for each in leaves((twin.args, dict(twin.kwargs))) if isinstance(each, Tensor) and each.dim()]
    dim = int(bool(given) and given[0].dim() == 2 and not given[0].is_floating_point())
    if not given or given[0].shape[dim] < 2:
        return None, dim
    for tensor in (each for each in given if each.shape[: dim + 1] == given[0].shape[: dim + 1]):
        expect_to_change(tensor, dim)
    return given[0], dim


def _largest(runs: Sequence[Run], report: Report, room: int, size: int) -> int | None:
    """The most that the changing dimension can be, under the leanest plan. None unless the step is one graph."""
    if len(runs) != 1 or set(runs[0].sizes.values()) != {size}:
        return None
    (run,), in_graph = runs, max(moment.total for moment in report.after if moment.run == 0)
    if any(moment.total > room for moment in report.after if moment.run):  # the update does not fit
        return 0
    with undisturbed():
        plan = run.counted(run.program.forecast(Goal("min"), run.sizes))
        beside = in_graph - run.plan.estimate.peak
        return _last(lambda n: beside + run.program.estimate(plan, dict.fromkeys(run.sizes, n)).peak, size, room)


def _last(peak_at: Callable[[int], int], start: int, room: int) -> int:
    """The largest size whose peak is within `room`, rounded down to five bits."""
    peak_at = cache(peak_at)
    top = next((start << n for n in range(_MOST_DOUBLINGS) if peak_at(start << n) > room), start << _MOST_DOUBLINGS)
    sizes = sorted(
        {size >> (shift := max(0, size.bit_length() - 5)) << shift for size in range(1, top, 1 + top // 4096)}
    )
    return ([0, *sizes])[bisect_right(sizes, room, key=peak_at)]
