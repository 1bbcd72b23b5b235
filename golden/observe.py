"""Running a case through lowtide and noting what happened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

import lowtide
from golden.case import Case
from golden.stepping import Stepper, eager_and_float64_results
from lowtide.measure.compare import Mismatch, compare
from lowtide.measure.meter import working_bytes
from lowtide.report.report import Report

EXECUTORS = ("aten", "inductor")

# Kernels keep scratch memory per thread and order their sums by thread, so figures repeat only at a fixed count.
THREADS = 2


@dataclass(frozen=True)
class Observation:
    """One case under one executor. Peaks are working bytes: above the weights, state and inputs."""

    executor: str
    fired: list[str]
    refused: list[str]
    peak: int
    predicted: int
    eager_peak: int
    mismatches: list[Mismatch]
    report: Report  # its text takes a search of its own, for the line on "min"


class Observer:
    """Observes a case under each executor, running eager only once."""

    def __init__(self, case: Case) -> None:
        self.case = case

    def observe(self, executor: str) -> Observation:
        torch.compiler.reset()
        options = {"strict": True, **self.case.options, "executor": executor}
        with pinned_threads():
            work = self.case.build()
            step = Stepper(work, lambda target: lowtide.apply_passes(target, **options))
            mismatches = compare(step.results(), *self._expected)
            peak = working_bytes(step, settle=2 if work.optimizer else 1)  # state may last for two steps
            report = lowtide.explain(step.target, *work.args, **work.kwargs)
            return Observation(
                executor=executor,
                fired=sorted({rewrite.rule for rewrite in report.rewrites}),
                refused=sorted({refusal.rule for refusal in report.refusals}),
                peak=peak,
                predicted=report.peak_after - report.held,
                eager_peak=self._eager_peak,
                mismatches=mismatches,
                report=report,
            )

    @cached_property
    def _expected(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return eager_and_float64_results(self.case)

    @cached_property
    def _eager_peak(self) -> int:
        return working_bytes(Stepper(self.case.build()))


@contextmanager
def pinned_threads() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(before)
