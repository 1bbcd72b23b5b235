"""Runs an optimizer's step as one graph, or else in stretches, or else as written."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.capture.fallbacks import fall_back
from lowtide.capture.function import compile_function
from lowtide.capture.patches import UntraceableError, as_one_graph
from lowtide.capture.stretches.programs import Programs
from lowtide.capture.stretches.recorder import Recorder, can_record
from lowtide.execute.signals import holding_signals
from lowtide.options import Options
from lowtide.remarks import Refusal, note_refusal
from lowtide.runtime.optimizers import uses_the_host, weights_of

# The `step` that an optimizer's instance has of its own, if any.
OwnStep = Callable[..., Any] | None


class Update:
    """It serves one optimizer, and does not keep it alive."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._compiled = compile_function(plain_step, options)
        self._programs = Programs(options)
        self._obstacle: Refusal | None = None

    def __call__(self, optimizer: Optimizer, own: OwnStep, args: Any, kwargs: dict[str, Any]) -> Any:
        if (obstacle := self._obstacle) is None:
            try:
                with as_one_graph():
                    return self._compiled(optimizer, own, args, kwargs)
            except UntraceableError as error:
                obstacle = Refusal("capture", str(error), error.source)
        result = self._in_stretches(obstacle, optimizer, own, args, kwargs)
        # Remember the obstacle only once the step has worked, since a bug in the user's code also stops a trace.
        self._obstacle = obstacle
        return result

    @torch.compiler.disable
    def _in_stretches(self, obstacle: Refusal, optimizer: Optimizer, own: OwnStep, args: Any, kwargs: Any) -> Any:
        step = partial(plain_step, optimizer, own)
        # No budget counts what is kept between stretches, and no stretch moves what is on the host.
        is_refused = isinstance(self._options.budget, int) or uses_the_host(optimizer) or not can_record()
        if is_refused or self._programs.refusal:
            as_written = replace(obstacle, reason=f"the optimizer runs as written: {obstacle.reason}")
            fall_back(self._programs.refusal or as_written, self._options)
            return uninterrupted(step, args, kwargs)
        note_refusal(replace(obstacle, reason=f"the update is not one graph, and runs in stretches: {obstacle.reason}"))
        return uninterrupted(partial(Recorder(self._programs, weights_of(optimizer)).call, step), args, kwargs)


def plain_step(optimizer: Optimizer, own: OwnStep, args: Any, kwargs: dict[str, Any]) -> Any:
    return type(optimizer).step(optimizer, *args, **kwargs) if own is None else own(*args, **kwargs)


def uninterrupted(step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    has_closure = any(map(callable, (*args, *kwargs.values())))  # it may take any time
    with nullcontext() if has_closure else holding_signals():
        return step(args, kwargs)
