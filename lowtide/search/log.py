"""The logger `lowtide.search`. INFO says what was searched and why it stopped, and DEBUG has every candidate."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from lowtide.search.tuning import Setting
from lowtide.units import size_text

log = logging.getLogger("lowtide.search")


def log_points(level: int, what: str, points: Sequence[Setting], unrewritten_seconds: float) -> None:
    """The fastest of them, and the leanest."""
    if points and log.isEnabledFor(level):
        ends = dict.fromkeys([min(points, key=lambda each: each.seconds), min(points, key=lambda each: each.peak)])
        figures = " to ".join(f"{size_text(each.peak)} in {each.seconds / unrewritten_seconds:.2f}x" for each in ends)
        rules = ", ".join(sorted({rule for each in ends for rule in each.rules})) or "no rewrite"
        log.log(level, "%s: %s (%s)", what, figures, rules)
