"""`lowtide.explain`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from inspect import signature
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from lowtide.api import temporarily_compiled
from lowtide.compat.dataless import has_data
from lowtide.measure.state import SavedState, reachable
from lowtide.report.dataless import without_data
from lowtide.report.holdings import Holdings
from lowtide.report.report import Report
from lowtide.runtime.recording import recording
from lowtide.runtime.steps import training_steps
from lowtide.runtime.storages import identities

_NOTHING: Any = object()


def explain(target: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Report:
    """Report what lowtide does to `target(*args, **kwargs)`, or to the `step` of an optimizer.

    `target` is what `apply_passes` or `torch.compile(backend="lowtide")` returned; anything else is explained under the
    default options. It runs, and then weights, gradients, optimizer state and random state are put back. On meta or
    fake tensors it is only planned, and needs no memory for them.

    With no target, or with a module that has been trained and none of its arguments, nothing runs. The report is then
    on the last step that training made.
    """
    if not args and not kwargs and (report := _of_training(target)):
        return report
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
            # A first step makes the state that all later ones carry, and shows which graphs share a budget.
            if _state_entries(optimizers) > entries or not recorded.is_settled:
                with recording() as recorded:
                    run(*args, **kwargs)
            return Report.of(recorded, Holdings.of(objects))
    finally:
        state.restore()


def _of_training(target: Any) -> Report | None:
    steps = training_steps()
    if target is _NOTHING:
        if not steps:
            raise ValueError("no step of training has run through lowtide yet: give explain a target and its arguments")
        return Report.of_training(steps[0])
    if (
        not isinstance(target, nn.Module)
        or isinstance(target, ScriptModule)
        or not signature(target.forward).parameters
    ):
        return None
    weights = identities(target.parameters())
    own = (step for step in steps if any(each.storage in weights for run in step.runs for each in run.inputs))
    return next((Report.of_training(step, [*target.modules(), *target.parameters()]) for step in own), None)


def _state_entries(optimizers: Sequence[Optimizer]) -> int:
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    return sum(len(state) if isinstance(state, dict) else 1 for state in states)
