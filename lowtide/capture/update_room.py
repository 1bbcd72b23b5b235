"""Compiles an optimizer whose own update would not fit the budget or the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.capture.optimizer import compile_optimizer
from lowtide.compat.unwrapping import is_wrapper
from lowtide.options import Options
from lowtide.remarks import Rewrite, note_rewrite
from lowtide.runtime import optimizers, steps
from lowtide.runtime.held import free_bytes
from lowtide.runtime.job import Job, trained_among
from lowtide.runtime.optimizers import weights_of
from lowtide.runtime.program import Program
from lowtide.units import size_text

_judged: WeakKeyDictionary[Program, WeakSet[Optimizer]] = WeakKeyDictionary()


def listen() -> None:
    steps.run_listeners.append(_before_run)


def _before_run(run: steps.Run, args: Sequence[Any]) -> None:
    program, step = run.program, steps.latest_step()
    if not (program.returns and run.has_data and step) or step.is_explained:
        return
    judged = _judged.setdefault(program, WeakSet())
    for optimizer in [each for each in optimizers.existing if each not in judged]:
        judged.add(optimizer)
        weights = [each for each in weights_of(optimizer) if each.requires_grad and each.device == program.device]
        if set(trained_among(args)).isdisjoint(weights) or any(map(is_wrapper, weights)):
            continue
        job, free = Job.of(weights), _free_bytes(step, program.device, weights)
        lacking = sum(weight.nbytes for weight in weights if weight.grad is None)
        if job.temporaries and free is not None and lacking + job.to_come + job.temporaries > free:
            compile_optimizer(optimizer, Options(executor=program.options.executor, quiet=True))
            detail = f"{type(optimizer).__name__} is compiled, to spare {size_text(job.temporaries)} of temporaries"
            note_rewrite(Rewrite("fuse_chain", detail))


def _free_bytes(step: steps.Step, device: torch.device, weights: Sequence[Tensor]) -> int | None:
    """What is left of the budget, or else of the device."""
    if step.ledger is None or step.ledger.budget is None:
        return free_bytes(device)
    step.ledger.held.note(weights)
    return step.ledger.budget - step.ledger.held.on(device, has_data=True).total
