"""The bytes that are in use on a device as a graph starts, and the most that could be."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from lowtide.compat.dataless import has_data
from lowtide.compat.dispatch import tree_leaves
from lowtide.runtime.optimizers import stepped
from lowtide.runtime.storages import StorageRef, reference, storages_of
from lowtide.target.devices import target_of

# The rest is for fragmentation and for libraries' workspaces.
_USABLE = 0.9
# Free memory is never quite the same twice. Rounded to these bits it mostly is, and finds its plan in the cache.
_BITS = 6


class InUse(NamedTuple):
    """`passing` may leave out what outlasts the step. Only its changes mean something."""

    total: int
    passing: int


class Held:
    """A GPU's allocator knows what is in use. A CPU's does not, so there the tensors of the step are followed."""

    def __init__(self, earlier: Held | None) -> None:
        self._weights: dict[StorageRef, weakref.ref[Tensor]] = dict(earlier._alive() if earlier else {})
        self._others: dict[StorageRef, torch.device] = {}

    def note(self, values: Iterable[Any]) -> None:
        for tensor in (value for value in values if isinstance(value, Tensor)):
            for storage in map(reference, storages_of(tensor)):
                if isinstance(tensor, nn.Parameter):
                    self._weights[storage] = weakref.ref(tensor)
                else:
                    self._others[storage] = tensor.device

    def lacks_gradient(self, storage: StorageRef) -> bool:
        weight = self._weights[storage]() if storage in self._weights else None
        return weight is not None and weight.grad is None

    def beside(self, tensor: Tensor) -> InUse:
        """On that tensor's device."""
        device = tensor.device
        if tensor.is_cuda and has_data(tensor):
            return InUse(allocated := torch.cuda.memory_allocated(device), allocated)
        tensors = (each for each in self._lasting() if isinstance(each, Tensor) and each.device == device)
        lasting = {storage for each in tensors for storage in storages_of(each)}
        passing = {each() for each, where in self._others.items() if where == device} - lasting
        nbytes = sum(storage.nbytes() for storage in passing if storage is not None)
        return InUse(nbytes + sum(storage.nbytes() for storage in lasting), nbytes)

    def _alive(self) -> Iterator[tuple[StorageRef, weakref.ref[Tensor]]]:
        return ((key, weight) for key, weight in self._weights.items() if key() is not None and weight() is not None)

    def _lasting(self) -> Iterator[Any]:
        optimizers = list(stepped)
        for weight in (each() for each in list(self._weights.values())):
            if weight is not None:
                yield from (weight, weight.grad)
                yield from tree_leaves([optimizer.state.get(weight) for optimizer in optimizers])


def usable_bytes(tensor: Tensor, in_use: int) -> int:
    """The budget that "auto" stands for on that tensor's device, where `in_use` bytes are taken already."""
    device, target = tensor.device, target_of(tensor.device)
    if not target.is_cpu and not has_data(tensor):
        most = target.card.memory
    elif tensor.is_cuda:
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        most = min(free + torch.cuda.memory_reserved(device), allowed)
    elif target.is_cpu:
        most = in_use * has_data(tensor) + psutil.virtual_memory().available
    else:
        raise ValueError(f'budget="auto" cannot tell how much memory is free on {device.type}: give a size instead')
    usable = int(_USABLE * most)
    shift = max(0, usable.bit_length() - _BITS)
    return usable >> shift << shift
