"""`lowtide.verify`: the user's own step through lowtide and eagerly, from the same state and seed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowtide.api import temporarily_compiled
from lowtide.capture.overrides import changed_options, running_eagerly
from lowtide.errors import BudgetError, LowtideError
from lowtide.measure.compare import Mismatch, compare
from lowtide.measure.trial import Trial
from lowtide.options import RULES, Options
from lowtide.progress import progress
from lowtide.report.report import Report
from lowtide.runtime.recording import recording
from lowtide.units import size_text

_MISMATCHES_SHOWN = 8


@dataclass(frozen=True)
class Verification:
    """Peaks are measured, in bytes above the weights, state and inputs."""

    compared: int
    eager_peak: int
    peak: int
    report: Report

    def __str__(self) -> str:
        rules = ", ".join(dict.fromkeys(rewrite.rule for rewrite in self.report.rewrites))
        done = f"Rewrites: {rules or 'none'}." if self.report.plans else "No graph ran through lowtide."
        return (
            f"The same as eager in all {self.compared} results. {done}\n"
            f"Measured peak above weights, state and inputs: {size_text(self.peak)}; eager's is "
            f"{size_text(self.eager_peak)}."
        )

    __repr__ = __str__


class MismatchError(LowtideError):
    """`at_fault` is a smallest set of passes that gives a mismatch; if it is empty, none is needed for one."""

    def __init__(self, message: str, mismatches: Sequence[Mismatch] = (), at_fault: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.mismatches, self.at_fault = list(mismatches), list(at_fault)


def verify(target: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Check `target(*args, **kwargs)`, or an optimizer's `step`, against eager. Raises `MismatchError` if it differs.

    `target` is what `apply_passes` or `torch.compile(backend="lowtide")` returned; anything else is verified under the
    default options. Unless the call differentiates by itself, a backward from its loss follows. Weights, gradients,
    optimizer state and random state are left as they were.
    """
    with temporarily_compiled(target) as run, progress("lowtide.verify", total=4) as bar:
        trial = Trial(target, run, args, kwargs)
        with running_eagerly():
            eager, reference = trial.eager_and_float64_results()
            bar.advance("ran eagerly")
            eager_peak = trial.peak()
            bar.advance("measured eager")

        def mismatches() -> list[Mismatch]:
            return compare(trial.results(), eager, reference)

        with recording() as recorded:
            found = mismatches()
        report = Report.of(recorded)
        bar.advance("compared")
        if found:
            raise _blamed(found, mismatches, [rewrite.rule for rewrite in report.rewrites])
        return Verification(len(eager), eager_peak, trial.peak(), report)


def _blamed(found: list[Mismatch], mismatches: Callable[[], list[Mismatch]], fired: list[str]) -> MismatchError:
    def fails(enabled: list[str], **settings: Any) -> bool:
        def change(options: Options) -> Options:
            return replace(options, disable=options.disable | (set(RULES) - set(enabled)), **settings)

        with changed_options(change):
            try:
                return bool(mismatches())
            except BudgetError:  # these passes cannot meet the byte budget, but may still be wrong
                pass
        return fails(enabled, **settings, budget="min")

    at_fault: list[str] = []
    if not fails([]):
        fired = list(dict.fromkeys(fired))
        at_fault = fired if fails(fired) else list(RULES)
        for rule in list(at_fault):
            others = [other for other in at_fault if other != rule]
            if others and fails(others):
                at_fault = others
        cause = (
            f"The pass at fault is {at_fault[0]!r}: pass disable={at_fault} to do without it."
            if len(at_fault) == 1
            else f"It takes the passes {at_fault} together: name one of them in disable= to avoid it."
        )
    elif not fails([], executor="aten"):
        cause = 'No pass is at fault, but the generated kernels are: pass executor="aten" to do without them.'
    else:
        cause = 'It differs with every pass disabled and executor="aten" too, so the fault is in capturing the code.'
    lines = [f"  {mismatch}" for mismatch in found[:_MISMATCHES_SHOWN]]
    lines += [f"  and {len(found) - len(lines)} more"] * (len(found) > len(lines))
    return MismatchError("\n".join(["not the same as eager:", *lines, cause]), found, at_fault)
