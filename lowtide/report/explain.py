"""`lowtide.explain`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lowtide.api import temporarily_compiled
from lowtide.compat.dataless import has_data
from lowtide.measure.state import SavedState, reachable
from lowtide.report.dataless import without_data
from lowtide.report.holdings import Holdings
from lowtide.report.report import Report
from lowtide.runtime.recording import recording


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report what lowtide does to `target(*args, **kwargs)`, or to the `step` of an optimizer.

    `target` is what `apply_passes` or `torch.compile(backend="lowtide")` returned; anything else is explained under the
    default options. It runs, and then weights, gradients, optimizer state and random state are put back. On meta or
    fake tensors it is only planned, and needs no memory for them.
    """
    roots = {"target": target, "args": args, "kwargs": kwargs}
    objects = [value for _, value in reachable(roots)]
    optimizers = [each for each in objects if isinstance(each, Optimizer)]
    empty = [each for each in objects if isinstance(each, Tensor) and not has_data(each)]
    state = SavedState(roots)
    try:
        with temporarily_compiled(target) as run, without_data(empty, optimizers) if empty else nullcontext():
            entries = _state_entries(optimizers)
            with recording() as recorded:
                run(*args, **kwargs)
            if _state_entries(optimizers) > entries:  # a first step makes the state that all later ones carry
                with recording() as recorded:
                    run(*args, **kwargs)
            return Report.of(recorded, Holdings.of(objects))
    finally:
        state.restore()


def _state_entries(optimizers: Sequence[Optimizer]) -> int:
    return sum(len(entries) for optimizer in optimizers for entries in optimizer.state.values())
