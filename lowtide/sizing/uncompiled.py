"""A job without lowtide, with and without checkpointing. Its calls are counted as they run on fake tensors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lowtide.capture.overrides import running_eagerly
from lowtide.cost.timing import Costs
from lowtide.runtime.eager import Counting
from lowtide.runtime.job import Job
from lowtide.runtime.storages import storages_in
from lowtide.sizing.answer import Need
from lowtide.sizing.training import Training
from lowtide.target.scratch import op_of_call


def in_eager(training: Training, job: Job, *, checkpoints: bool) -> Need | None:
    """None if there are no layers to checkpoint."""
    with training.running() as (twin, _), running_eagerly():
        layers = list(_layers_of(twin.model)) if checkpoints else []
        if checkpoints and not layers:
            return None
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)  # type: ignore[method-assign]
        if twin.accumulation > 1:
            for weight in twin.weights:
                weight.grad = torch.empty_like(weight)
        present = [*twin.tensors, *(each.grad for each in twin.weights)]
        with torch.autograd.set_multithreading_enabled(False), _Timing(present) as counted:
            twin.batch()
        held = sum(storages_in(present).values()) + job.state + twin.workspaces
        update = job.temporaries + (0 if twin.accumulation > 1 else job.gradients)
        return Need(held + max(counted.peak, update), 0, twin.accumulation * counted.seconds + twin.update_seconds(job))


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, which is what libraries checkpoint."""
    for child in module.children():
        is_layer = isinstance(module, (nn.ModuleList, nn.Sequential)) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_layer else _layers_of(child)


class _Timing(Counting):
    def __init__(self, inputs: list[Any]) -> None:
        super().__init__(inputs)
        self.seconds, self._costs = 0.0, Costs({})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "aten":
            self.seconds += self._costs.seconds_alone(
                op_of_call(torch.device("cpu"), func, args, kwargs or {}, results)
            )
        return results
