"""The report of one step, which may have run several graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from lowtide.passes.search import Plan
from lowtide.report.record import Recording, Refusal, Rewrite
from lowtide.report.step import peaks_in_step
from lowtide.report.tensors import LiveTensor, tensors_at_peak
from lowtide.report.units import size_text

_TENSORS_SHOWN = 8


@dataclass(frozen=True)
class Report:
    """Peaks are predicted totals in bytes. They include `held`: the weights, state and inputs that the graphs read."""

    peak_before: int
    peak_after: int
    held: int
    slowdown: float
    rewrites: list[Rewrite]
    refusals: list[Refusal]
    at_peak: list[LiveTensor]
    plans: list[Plan]

    @classmethod
    def of(cls, recording: Recording) -> Report:
        plans = [plan for plan, _ in recording.runs]
        inputs = {each.storage: each for _, given in recording.runs for each in given if not each.is_computed}
        held = sum(each.nbytes for each in inputs.values())
        offloaded = sum(plan.before.held - plan.estimate.held for plan in plans)
        before, after = peaks_in_step(recording, rewritten=False), peaks_in_step(recording, rewritten=True)
        highest = plans[after.index(max(after))] if plans else None
        seconds_before = sum(plan.before.seconds for plan in plans)
        return cls(
            peak_before=held + max(before, default=0),
            peak_after=held - offloaded + max(after, default=0),
            held=held - offloaded,
            slowdown=sum(plan.estimate.seconds for plan in plans) / seconds_before if plans else 1.0,
            rewrites=[rewrite for plan in dict.fromkeys(plans) for rewrite in plan.rewrites],
            refusals=list(dict.fromkeys([*recording.refusals, *(each for plan in plans for each in plan.refusals)])),
            at_peak=tensors_at_peak(highest) if highest else [],
            plans=plans,
        )

    def __str__(self) -> str:
        rewrites = [(each.rule, size_text(each.saved), each.detail, each.source) for each in self.rewrites]
        refusals = [(each.rule, each.reason, each.hint, each.source) for each in self.refusals]
        tensors = [(size_text(x.nbytes), x.type, x.op, x.module, x.source) for x in self.at_peak[:_TENSORS_SHOWN]]
        sections = [
            self._summary(),
            _table(rewrites, ["rewrite", "saved", "what", "where"]) or "Nothing was rewritten.",
            _table(refusals, ["refused", "why", "hint", "where"]),
            _table(tensors, ["live at the peak", "tensor", "made by", "module", "where"]),
        ]
        return "\n\n".join(filter(None, sections))

    __repr__ = __str__

    def _summary(self) -> str:
        if not self.plans:
            return "No graph ran through lowtide."
        rows = [
            (label, size_text(peak), size_text(peak - self.held), f"{time:.2f}x")
            for label, peak, time in (("before", self.peak_before, 1), ("after", self.peak_after, self.slowdown))
        ]
        return _table(rows, ["predicted", "peak", "above weights, state and inputs", "time"])


def _table(rows: Sequence[Sequence[str]], headers: list[str]) -> str:
    widths = [60 if header in ("what", "why", "hint") else None for header in headers]
    return tabulate(rows, headers, maxcolwidths=widths, disable_numparse=True) if rows else ""
