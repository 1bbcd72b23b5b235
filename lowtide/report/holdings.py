"""Sorts the memory that exists before a step into weights, buffers, optimizer state and gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowtide.compat.dispatch import tree_leaves
from lowtide.runtime.recording import Input


@dataclass(frozen=True)
class Holdings:
    """Storages, by their `id`."""

    weights: dict[int, Any]
    buffers: dict[int, Any]
    optimizer_state: dict[int, Any]
    gradients: dict[int, Any]

    @classmethod
    def of(cls, objects: Sequence[Any]) -> Holdings:
        optimizers = [each for each in objects if isinstance(each, Optimizer)]
        weights = [each for each in objects if isinstance(each, nn.Parameter)]
        weights += [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
        modules = [each for each in objects if isinstance(each, nn.Module)]
        return cls(
            _storages(weights),
            _storages(buffer for module in modules for buffer in module.buffers(recurse=False)),
            _storages(tree_leaves([list(each.state.values()) for each in optimizers])),
            _storages(weight.grad for weight in weights),
        )

    def kind(self, given: Input) -> str:
        if given.is_weight or given.storage in self.weights:
            return "weights"
        if given.storage in self.optimizer_state or given.storage in self.buffers:
            return "state"
        return "gradients" if given.storage in self.gradients else "inputs"


def _storages(tensors: Iterable[Any]) -> dict[int, Any]:
    dense = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.layout is torch.strided]
    return {id(storage): storage for storage in map(Tensor.untyped_storage, dense)}
