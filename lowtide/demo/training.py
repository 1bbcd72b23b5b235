"""An ordinary training loop, with a meter on it."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.demo.task import Task
from lowtide.measure.meter import MIB, seconds, working_bytes
from lowtide.progress import progress

MIN_STEPS = 3

Prepare = Callable[[nn.Module], Any]


@dataclass(frozen=True)
class Run:
    losses: list[float]
    peak: int
    first_step_seconds: float
    step_seconds: float


def train(task: Task, prepare: Prepare, steps: int, device: str) -> Run:
    """Train a copy of the task's model. The first step compiles, the second is metered and the rest are timed."""
    model = copy.deepcopy(task.model).to(device).train()
    # The unfused update makes temporaries that could be the peak under every system, and hide their differences.
    optimizer = torch.optim.AdamW(model.parameters(), lr=task.learning_rate, fused=True)
    forward = prepare(model)
    losses: list[float] = []

    def step(batch: Tensor) -> None:
        loss = forward(input_ids=batch, labels=batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    torch.manual_seed(0)
    peak, times = 0, []
    for number, batch in enumerate(task.batches(steps, device), start=1):
        if number == 2:
            peak = working_bytes(partial(step, batch), device, settle=False)
            measured = f"peak {peak / MIB:,.0f} MiB"
        else:
            # Compiling a deep model takes minutes. lowtide adds its own phases to this line.
            with progress("  first step") if number == 1 else nullcontext():
                times.append(seconds(partial(step, batch), device))
            measured = f"{times[-1]:.2f} s"
        print(f"  step {number}/{steps}  loss {losses[-1]:.4f}  {measured}", flush=True)
    return Run(losses, peak, times[0], statistics.median(times[1:]))
