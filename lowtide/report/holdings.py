"""Sorts the memory that exists before a step into weights, buffers, optimizer state and gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lowtide.compat.dispatch import tree_leaves
from lowtide.runtime.job import Job
from lowtide.runtime.optimizers import uses_the_host
from lowtide.runtime.storages import Input, StorageRef, storages_in


@dataclass(frozen=True)
class Holdings:
    """The bytes of storages. In real training, `job` has what the optimizers of the step's weights add."""

    weights: dict[StorageRef, int]
    buffers: dict[StorageRef, int]
    optimizer_state: dict[StorageRef, int]
    gradients: dict[StorageRef, int]
    hosts: bool = False  # whether an optimizer has anything on the host
    job: Job | None = None

    @classmethod
    def of(cls, objects: Sequence[Any]) -> Holdings:
        optimizers = [each for each in objects if isinstance(each, Optimizer)]
        weights = [each for each in objects if isinstance(each, nn.Parameter)]
        weights += [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
        modules = [each for each in objects if isinstance(each, nn.Module)]
        return cls(
            storages_in(weights),
            storages_in(buffer for module in modules for buffer in module.buffers(recurse=False)),
            storages_in(tree_leaves([list(each.state.values()) for each in optimizers])),
            storages_in(weight.grad for weight in weights),
            any(map(uses_the_host, optimizers)),
        )

    def kind(self, given: Input) -> str:
        if given.is_weight or given.storage in self.weights:
            return "weights"
        if given.hosted or given.storage in self.optimizer_state or given.storage in self.buffers:
            return "state"
        return "gradients" if given.storage in self.gradients else "inputs"
