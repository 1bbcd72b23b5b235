"""Gives a `step` of its own to an optimizer that was not compiled, and that has tensors on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.capture.optimizer import CompiledStep
from lowtide.capture.update import plain_step
from lowtide.compat.optimizers import SchedulerAware, note_step, without_schedulers_wrapper
from lowtide.errors import warn_once
from lowtide.execute.signals import holding_signals
from lowtide.hosting.pieces import can_go_in_pieces, update_in_pieces
from lowtide.options import Options
from lowtide.runtime import optimizers
from lowtide.runtime.optimizers import offloaded, uses_the_host


def listen() -> None:
    optimizers.early_listeners.append(_take_over)


def _take_over(optimizer: Optimizer) -> None:
    if isinstance(vars(optimizer).get("step"), SchedulerAware) or not uses_the_host(optimizer):
        return
    if can_go_in_pieces(optimizer) and without_schedulers_wrapper(optimizer) is None:
        StepInPieces(optimizer, Options()).install()
    elif optimizers.stepped.get(optimizer):
        warn_once(
            f"hosted {type(optimizer)}",
            f"each op in the step of {type(optimizer).__name__} fetches its own operands from the host, which is slow. "
            "With apply_passes(optimizer), each tensor moves once.",
        )


class StepInPieces(CompiledStep):
    """Pickled optimizers name this class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        note_step(self.optimizer)
        if torch.compiler.is_dynamo_compiling():
            return plain_step(self.optimizer, None, args, kwargs)
        return _hooked_step(self.optimizer, *args, **kwargs)


@torch.compiler.disable
@Optimizer.profile_hook_step
def _hooked_step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = closure() if closure else None
    with holding_signals(), torch.no_grad():
        update_in_pieces(optimizer, hosts_state=optimizer in offloaded)
    return loss
