"""What one forward keeps for its backward. Changing a tensor before backward raises only if eager saves that tensor."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import (
    has_saved_tensor_hooks,
    release_saved_tensors,
    version_of,
    watcher_of,
    watcher_of_subclass,
)
from lowtide.compat.dataless import has_data
from lowtide.compat.unwrapping import is_wrapper
from lowtide.graph.transfers import device_of, starts_in
from lowtide.hosting.link import finish_transfers
from lowtide.passes.backward.halves import Halves
from lowtide.runtime.loans import loan_of


class Saved:
    """The tensors go to `ctx`, where autograd checks their versions and saved-tensor hooks see them."""

    def __init__(
        self,
        ctx: Any,
        halves: Halves,
        values: list[Any],
        args: Sequence[Any],
        outputs: Sequence[Any],
        subclasses: Sequence[Any],
    ) -> None:
        self._borrowed: list[tuple[Tensor, int]] = []
        for index in (index for index in halves.borrowed if _is_plain(values[index])):
            values[index] = self._borrow(values[index])
        for index in halves.lent:
            values[index] = loan_of(values[index])
        watched = [*(args[index] for index in halves.watched_inputs), *(outputs[i] for i in halves.watched_outputs)]
        watched = [each for each in watched if isinstance(each, Tensor)]  # backward also reads sizes
        watchers = [watcher_of(tensor) for tensor in watched if _is_plain(tensor)]
        if has_saved_tensor_hooks():  # they run on the host, and may read an activation that is on its way there
            finish_transfers(set(map(device_of, starts_in(halves.forward))))
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values), *watchers)
        # An output on demand cannot have a watcher, so note its version. A strong reference would keep its operands.
        self._on_demand = [(weakref.ref(x), version_of(x)) for x in watched if not _is_plain(x) and has_data(x)]
        wrappers = filter(is_wrapper, subclasses)  # a write to one need not show in the tensors inside it
        self._wrappers = [(watcher_of_subclass(x), version_of(x)) for x in wrappers if not x.is_inference()]
        self._numbers = {index: value for index, value in enumerate(values) if not isinstance(value, Tensor)}
        self._count = len(values)

    def take(self, ctx: Any) -> list[Any]:
        values = [self._numbers.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors[: self._count])]
        for tensor, version in (*((each(), version) for each, version in self._on_demand), *self._wrappers):
            if tensor is not None and version_of(tensor) != version:
                raise modified(f"a tensor of shape {list(tensor.shape)}")
        release_saved_tensors(ctx)
        return values

    @property
    def is_intact(self) -> bool:
        """Whether the tensors that the reserve borrowed are as forward read them."""
        return all(version_of(watcher) == version for watcher, version in self._borrowed)

    def _borrow(self, tensor: Tensor) -> Tensor:
        """An alias of `tensor` with its own version counter, so that autograd ignores the caller's changes."""
        if tensor.is_inference():  # it has no version, and autograd refuses to save it
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        self._borrowed.append((watcher_of(tensor), version_of(tensor)))
        return tensor.data


def modified(what: str) -> RuntimeError:
    """The error for a changed tensor. It uses autograd's wording, because callers match on that."""
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter)
