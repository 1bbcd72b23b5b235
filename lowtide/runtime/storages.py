"""The memory of a graph's inputs, described in a way that does not keep it alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.compat.unwrapping import plain_tensors_in
from lowtide.hosting.choices import is_on_host
from lowtide.hosting.tensor import Hosted
from lowtide.lazy.tensor import LazyTensor

# References to one storage are equal, and those to different storages never are, even once these are freed.
StorageRef = weakref.ref[torch.UntypedStorage]

_NO_STORAGE = torch.UntypedStorage()


class Input(NamedTuple):
    storage: StorageRef
    nbytes: int
    is_weight: bool
    is_computed: bool  # by an earlier part of the step
    requires_grad: bool
    shard: int | None = None  # for a weight that is gathered for this graph, the bytes that the rank keeps
    has_gradient: bool = False
    hosted: int = 0  # its bytes, if they are on the host instead

    @property
    def lasting(self) -> int:
        return self.nbytes if self.shard is None else self.shard


def inputs_in(args: Iterable[Any], *, is_first: bool, share: float | None = None) -> list[Input]:
    """One for each plain tensor. `is_first` says that no graph of the step has run yet.

    `share` is what a rank keeps of the weights, if they are gathered for this graph.
    """
    inputs = []
    for tensor in (arg for arg in args if isinstance(arg, Tensor)):
        is_weight, is_computed = isinstance(tensor, nn.Parameter), not (is_first or tensor.is_leaf)
        has_gradient = is_weight and tensor.grad is not None
        for part in plain_tensors_in(tensor):
            storage, hosted = storage_of(part), part.nbytes if is_on_host(part) else 0
            nbytes = 0 if hosted else storage.nbytes()
            shard = int(share * nbytes) if share and is_weight else None
            given = Input(reference(storage), nbytes, is_weight, is_computed, tensor.requires_grad, shard, has_gradient)
            inputs.append(given._replace(hosted=hosted) if hosted else given)
    return inputs


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    is_dense = tensor.layout is torch.strided and not isinstance(tensor, LazyTensor)
    return tensor.untyped_storage() if is_dense else _NO_STORAGE


def storages_of(tensor: Tensor) -> Iterator[torch.UntypedStorage]:
    """Those on its device. A subclass may have several."""
    return (storage_of(part) for part in plain_tensors_in(tensor) if not isinstance(part, Hosted))


def storages_in(values: Iterable[Any]) -> dict[StorageRef, int]:
    """The bytes of each."""
    storages = (each for value in values if isinstance(value, Tensor) for each in storages_of(value))
    return {reference(storage): storage.nbytes() for storage in storages}


def identities(tensors: Iterable[Tensor]) -> set[StorageRef]:
    """What `inputs_in` knows these tensors by, whether or not they are on the host."""
    return {reference(storage_of(part)) for tensor in tensors for part in plain_tensors_in(tensor)}


def reference(storage: torch.UntypedStorage) -> StorageRef:
    hash(made := weakref.ref(storage))  # a dead reference can be a key only if it was hashed before
    return made
