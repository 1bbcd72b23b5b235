"""How a record keeps a real tensor as it is now.

The user may write to it later, and a write through `.data`, NumPy or a fused optimizer leaves no trace. So the record
takes a copy, and all records share one copy of a weight for as long as the weight equals it. A wide tensor is borrowed:
its memory is copied only if somebody writes to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from lowtide.compat.borrowing import borrow, can_borrow
from lowtide.lazy.calls import Call, Source

_weights: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()
_on_offer: ContextVar[Collection[UntypedStorage]] = ContextVar("on_offer", default=())


@contextmanager
def offering(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile these may be borrowed. That is judged now, before autograd saves them and so seems to share them."""
    token = _on_offer.set({tensor.untyped_storage() for tensor in tensors if can_borrow(tensor)})
    try:
        yield
    finally:
        _on_offer.reset(token)


def kept(tensor: Tensor) -> Source:
    if (value := borrow(tensor) if tensor.untyped_storage() in _on_offer.get() else None) is None:
        return copied(tensor)
    source, storage = Source(value, 0, _edge_to(tensor)), value.untyped_storage()
    source.copies = {-storage.data_ptr(): storage.nbytes()}  # all who borrow it keep the same bytes alive
    return source


def copied(tensor: Tensor) -> Source:
    distinct = without_repeats(tensor.detach())
    return Source(distinct.clone().expand(tensor.shape), distinct.nbytes, _edge_to(tensor))


def shared(weight: Tensor) -> Source:
    return Source(_copy_of(weight), weight.nbytes, _edge_to(weight), weight)


def taken(tensor: Tensor, *, is_copy: bool) -> Source:
    """For a tensor that the user cannot reach."""
    return Source(tensor.detach(), tensor.nbytes if is_copy else 0, _edge_to(tensor))


def without_repeats(tensor: Tensor) -> Tensor:
    """The part of an expanded tensor that expands to all of it."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


@contextmanager
def without_copies_of_weights(calls: Iterable[Call], *, is_last_run: bool) -> Iterator[None]:
    """While `calls` run, let go of each copy whose weight is unchanged. That makes room for a large result."""
    released = []
    for source in (call for call in calls if isinstance(call, Source)):
        if (weight := source.weight()) is not None and _is_unchanged(weight, source.value):
            source.value = weight.detach()
            released.append(source)
    try:
        yield
        if is_last_run:
            released.clear()
    finally:
        for source in released:
            source.value = _copy_of(source.value)


def _copy_of(weight: Tensor) -> Tensor:
    key = weight.data_ptr(), *_layout(weight)
    copy = _weights.get(key)
    if copy is None or not torch.equal(weight, copy):
        with torch.inference_mode(False):  # a later call may want its gradient
            copy = _weights[key] = weight.detach().clone()
    return copy


def _is_unchanged(weight: Tensor, copy: Tensor) -> bool:
    is_there = weight.untyped_storage().nbytes() >= copy.nbytes  # FSDP empties it between uses
    return is_there and _layout(weight) == _layout(copy) and torch.equal(weight, copy)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _edge_to(tensor: Tensor) -> Tensor | None:
    return _Edge.apply(tensor) if tensor.requires_grad and torch.is_grad_enabled() else None


class _Edge(torch.autograd.Function):
    """Stands for a tensor in autograd's graph as that is now. It has the tensor's shape, and one element of memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.ndim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
