"""A step's memory and host syncs on a GPU."""

import warnings
from functools import partial
from typing import NamedTuple

import torch

import lowtide
from golden.stepping import Stepper
from lowtide.graph.intrinsics import Loop
from lowtide.graph.sizes import evaluate
from lowtide.measure.meter import MIB, working_bytes
from tools.dry_gpu import state

# At a CPU's sizes a GPU spends its time launching kernels, and no rewrite pays.
SCALE = 4
EXECUTORS = ["aten", "inductor"]


class Usage(NamedTuple):
    """`requested` is the peak before the allocator rounds each block up, by as much as 1 MiB."""

    peak: int
    requested: int
    syncs: int


def usage_of(step):
    step(), step()  # an optimizer's second and third steps may compile again
    peak = working_bytes(step, "cuda")
    requested = torch.cuda.memory.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    return Usage(peak, requested["peak"] - requested["current"], syncs_in(step))


def syncs_in(step):
    if state.is_active():
        before = state.syncs()
        step()
        return state.syncs() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def counts_of_skipped_rows(report):
    """How often a step waits for such a count."""

    def within(graph, sizes):
        for loop in (op.target for op in graph.ops if isinstance(op.target, Loop)):
            rows = loop.rows_in(extent := evaluate(loop.extent, sizes))
            yield (loop.skipped is not None) + -(-extent // rows) * sum(within(loop.body, {**sizes, loop.symbol: rows}))

    return sum(sum(within(plan.graph, plan.sizes)) for plan in report.plans)


def compiled(case, scale=SCALE, **options):
    options = {"strict": True, **case.options, **options}
    return Stepper(case.build("cuda", scale), partial(lowtide.apply_passes, **options))


def report_of(step):
    return lowtide.explain(step.target, *step.work.args, **step.work.kwargs)


def observed(case, scale=SCALE, **options):
    """lowtide's usage, and its report."""
    step = compiled(case, scale, **options)
    usage, report = usage_of(step), report_of(step)
    predicted, rules = report.peak_after - report.held, sorted({each.rule for each in report.rewrites})
    print(
        f"{usage.peak / MIB:.1f} MiB, {usage.requested / MIB:.1f} requested, {predicted / MIB:.1f} predicted; {rules}"
    )
    return usage, report


def eager_usage(case, scale=SCALE):
    usage = usage_of(Stepper(case.build("cuda", scale)))
    print(f"eager: {usage.peak / MIB:.1f} MiB, {usage.requested / MIB:.1f} requested")
    return usage
