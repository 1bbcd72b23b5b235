"""`lowtide.explain`."""

from __future__ import annotations

from typing import Any

from lowtide.api import temporarily_compiled
from lowtide.measure.state import SavedState
from lowtide.report.record import recording
from lowtide.report.report import Report


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report what lowtide does to `target(*args, **kwargs)`, or to the `step` of an optimizer.

    `target` is what `apply_passes` or `torch.compile(backend="lowtide")` returned; anything else is explained under the
    default options. It runs once, and then weights, gradients, optimizer state and random state are put back.
    """
    state = SavedState({"target": target, "args": args, "kwargs": kwargs})
    try:
        with temporarily_compiled(target) as run, recording() as recorded:
            run(*args, **kwargs)
    finally:
        state.restore()
    return Report.of(recorded)
