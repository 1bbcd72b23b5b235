"""The bytes that are in use on a device as a graph starts, and the most that could be."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.saved_tensors import saved_behind
from lowtide.hosting.cells import kept_bytes
from lowtide.hosting.host_memory import available_bytes
from lowtide.hosting.tensor import Hosted
from lowtide.runtime.optimizers import existing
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
        self._nodes: set[int] = set()

    def note(self, values: Iterable[Any]) -> None:
        for tensor in (value for value in values if isinstance(value, Tensor)):
            if isinstance(tensor, Hosted) and isinstance(tensor, nn.Parameter):  # for its gradient and its state
                self._weights[reference(tensor.untyped_storage())] = weakref.ref(tensor)
            for storage in map(reference, storages_of(tensor)):
                if isinstance(tensor, nn.Parameter):
                    self._weights[storage] = weakref.ref(tensor)
                else:
                    self._others[storage] = tensor.device

    def note_saved_for(self, tensors: Iterable[Tensor]) -> None:
        """Code that ran eagerly to make `tensors`, such as a recurrent layer, holds memory until its backward."""
        self.note(saved_behind(tensors, self._nodes))

    def lacks_gradient(self, storage: StorageRef) -> bool:
        weight = self._weights[storage]() if storage in self._weights else None
        return weight is not None and weight.grad is None

    def on(self, device: torch.device, *, has_data: bool) -> InUse:
        if device.type == "cuda" and has_data:
            return InUse(allocated := allocated_bytes(device), allocated)
        tensors = (each for each in self._lasting() if isinstance(each, Tensor) and each.device == device)
        lasting = {storage for each in tensors for storage in storages_of(each)}
        passing = {each() for each, where in self._others.items() if where == device} - lasting
        nbytes = sum(storage.nbytes() for storage in passing if storage is not None)
        return InUse(nbytes + sum(storage.nbytes() for storage in lasting), nbytes)

    def _alive(self) -> Iterator[tuple[StorageRef, weakref.ref[Tensor]]]:
        return ((key, weight) for key, weight in self._weights.items() if key() is not None and weight() is not None)

    def _lasting(self) -> Iterator[Any]:
        optimizers = list(existing)
        for weight in (each() for each in list(self._weights.values())):
            if weight is not None:
                yield from (weight, weight.grad)
                yield from tree_leaves([optimizer.state.get(weight) for optimizer in optimizers])


def allocated_bytes(device: torch.device) -> int:
    """Without the copies of hosted weights, which give way to any plan. A CPU's allocator does not know."""
    return torch.cuda.memory_allocated(device) - kept_bytes(device) if device.type == "cuda" else 0


def free_bytes(device: torch.device) -> int | None:
    """What a plan may take on `device` beyond what is there now. None if the device does not say."""
    if device.type != "cuda" and not target_of(device).is_cpu:
        return None
    in_use = allocated_bytes(device)
    return usable_bytes(device, in_use, has_data=True) - in_use


def usable_bytes(device: torch.device, in_use: int, *, has_data: bool) -> int:
    """The budget that "auto" stands for on `device`, where `in_use` bytes are taken already."""
    target = target_of(device)
    if not target.is_cpu and not has_data:
        most = target.card.memory
    elif device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        most = min(free + torch.cuda.memory_reserved(device), allowed)
    elif target.is_cpu:
        most = available_bytes() + (in_use if has_data else 0)
    else:
        raise ValueError(f'budget="auto" cannot tell how much memory is free on {device.type}: give a size instead')
    usable = int(_USABLE * most)
    shift = max(0, usable.bit_length() - _BITS)
    return usable >> shift << shift
