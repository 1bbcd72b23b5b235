"""One job on the meta device, and a copy of it that can run without data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowtide.measure.results import first_loss
from lowtide.measure.state import reachable
from lowtide.report.dataless import without_data
from lowtide.runtime.job import Job
from lowtide.runtime.optimizers import meet
from lowtide.target.gpus import Gpu
from lowtide.target.machines import machine_of

# cuBLAS takes a workspace from the allocator for forward's thread and for backward's.
_WORKSPACES, _HOPPERS_WORKSPACES = 2 * (8 << 20), 2 * (32 << 20)


@dataclass(frozen=True)
class Training:
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    card: Gpu
    optimizer: Callable[[list[nn.Parameter]], Optimizer]
    accumulation: int
    autocast: torch.dtype | None

    @property
    def weights(self) -> list[nn.Parameter]:
        return [each for each in self.model.parameters() if each.requires_grad]

    @property
    def tensors(self) -> list[Tensor]:
        found = reachable({"model": self.model, "args": self.args, "kwargs": self.kwargs})
        return [value for _, value in found if isinstance(value, Tensor)]

    @property
    def workspaces(self) -> int:
        return _HOPPERS_WORKSPACES if self.card.capability >= (9, 0) else _WORKSPACES

    @contextmanager
    def running(self, *, with_state: bool = False) -> Iterator[tuple[Training, Optimizer]]:
        """A copy on fake tensors, and its optimizer."""
        model, args, kwargs = copy.deepcopy((self.model, self.args, self.kwargs))
        twin = Training(model.train(), args, kwargs, self.card, self.optimizer, self.accumulation, self.autocast)
        meet(optimizer := self.optimizer(twin.weights))
        with without_data(twin.tensors, [optimizer] if with_state else [], self.card):
            yield twin, optimizer

    def batch(self) -> None:
        """Forward and backward. As in a trainer, only the loss is kept in between."""
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            loss = first_loss(self.model(*self.args, **self.kwargs))
        if not loss.requires_grad or loss.numel() != 1:
            raise ValueError("fit needs a module whose output is its loss, or has it first: a scalar with a gradient")
        loss.backward()

    def update_seconds(self, job: Job, linked: int = 0) -> float:
        """It reads and writes the weights, the gradients and the state. `linked` bytes of those come from the host."""
        machine = machine_of(self.card)
        return max(2 * (2 * job.gradients + job.state) / machine.bandwidth, linked / machine.link)
