"""A report's content as sentences and tables of plain text, for the terminal and for the page alike."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lowtide.report.step import KINDS, Moment
from lowtide.runtime.tensors import LiveTensor
from lowtide.units import size_text

if TYPE_CHECKING:
    from lowtide.report.report import Report

# Tensors are large if they have this share of all the tensors at the peak.
_LARGE = 0.05
_BAR = 24


class Table(NamedTuple):
    """The first header names the table."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def verdict(report: Report) -> str:
    if not report.plans:
        return "No graph ran through lowtide."
    peak, budget = report.peak_after, report.budget
    sentence = f"Predicted peak: {size_text(peak)}, from {size_text(report.peak_before)}."
    if report.host:
        sentence += f" {size_text(report.host)} more wait on the host."
    if budget is None:
        return sentence
    if report.meets_budget:
        return f"{sentence} The budget of {size_text(budget)} is met, with {size_text(budget - peak)} to spare."
    return f"{sentence} The budget of {size_text(budget)} is NOT met: the step is {size_text(peak - budget)} over."


def summary(report: Report) -> Table:
    def row(label: str, moments: Sequence[Moment], time: float) -> list[str]:
        highest = max(moments, key=lambda moment: moment.total)
        return [label, size_text(highest.total), *map(size_text, highest.live), f"{time:.2f}x"]

    steps = ("before", report.before, 1.0), ("after", report.after, report.slowdown)
    rows, blank = [row(*step) for step in steps if step[1]], [""] * len(KINDS)
    if rows and report.peak_eager is not None:
        rows.insert(0, ["eager", size_text(report.peak_eager), *blank, ""])
    if rows and report.leanest:
        rows.append(['"min"', size_text(report.leanest.peak), *blank, f"{report.leanest.slowdown:.2f}x"])
    return Table(("predicted", "peak", *KINDS, "time"), rows)


def frontier(report: Report) -> Table:
    """Each row's peak, as a budget, buys its plan."""
    highest = max((point.peak for point in report.frontier), default=0)
    rows = [
        (
            size_text(x.peak),
            f"{x.slowdown:.2f}x",
            "#" * math.ceil(_BAR * x.peak / highest),
            "chosen" if x.is_chosen else "",
            ", ".join(x.rules),
        )
        for x in report.frontier
    ]
    return Table(("budget", "time", "peak", "plan", "rewrites"), rows if len(rows) > 1 else [])


def rewrites(report: Report) -> Table:
    rows = [(each.rule, size_text(each.saved), each.detail, each.source) for each in report.rewrites]
    if rows and report.remainder:
        rows.append(("(remainder)", size_text(report.remainder), "credited to no single rewrite", ""))
    return Table(("rewrite", "saved", "what", "where"), rows)


def loops(report: Report) -> Table:
    rows = [
        (f"{loop.extent:,} rows{_times(count)}", f"{loop.rows:,}", f"{loop.shards:,}", loop.source)
        for loop, count in Counter(report.loops).items()
    ]
    return Table(("loop over", "rows per shard", "shards", "where"), rows)


def refusals(report: Report) -> Table:
    rows = [(each.rule, each.reason, each.hint, each.source) for each in report.refusals]
    return Table(("refused", "why", "hint", "where"), rows)


def tensors(report: Report, most: int) -> Table:
    """The tensors at the peak. Those that one source line makes in every layer share a row."""
    groups = _grouped(report.at_peak, lambda x: (x.type, x.op, x.source, _without_numbers(x.module)))
    rows = [
        (size_text(_bytes(group)), group[0].type + _times(len(group)), group[0].op, _modules(group), group[0].source)
        for group in groups[:most]
    ]
    if rest := [tensor for group in groups[most:] for tensor in group]:
        rows.append((size_text(_bytes(rest)), f"{len(rest):,} more", "", "", ""))
    return Table(("at the peak", "tensor", "made by", "module", "where"), rows)


def reasons(report: Report) -> Table:
    """Why the large tensors are at the peak. Those of one type that stay for one reason share a row."""
    least = _LARGE * _bytes(report.at_peak)
    groups = [group for group in _grouped(report.at_peak, lambda x: (x.type, x.reason)) if _bytes(group) >= least]
    rows = [(size_text(_bytes(group)), group[0].type + _times(len(group)), group[0].reason) for group in groups]
    return Table(("still there", "tensor", "why"), rows)


def _grouped(live: Sequence[LiveTensor], key: Callable[[LiveTensor], tuple[str, ...]]) -> list[list[LiveTensor]]:
    """The largest group first."""
    alike: dict[tuple[str, ...], list[LiveTensor]] = defaultdict(list)
    for tensor in live:
        alike[key(tensor)].append(tensor)
    return sorted(alike.values(), key=lambda group: -_bytes(group))


def _bytes(group: Sequence[LiveTensor]) -> int:
    return sum(tensor.nbytes for tensor in group)


def _times(count: int) -> str:
    return f" x{count}" if count > 1 else ""


def _modules(group: Sequence[LiveTensor]) -> str:
    names = {tensor.module for tensor in group}
    return names.pop() if len(names) == 1 else _without_numbers(names.pop())


def _without_numbers(module: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in module.split("."))
