"""What one forward keeps for its backward. Changing a tensor before backward raises only if eager saves that tensor."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import graph_is_kept, release_saved_tensors, version_of, watcher_of
from lowtide.compat.dataless import has_data
from lowtide.passes.backward.halves import Halves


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
        watched = [*(args[index] for index in halves.watched_inputs), *(outputs[i] for i in halves.watched_outputs)]
        watched = [each for each in (*watched, *subclasses) if isinstance(each, Tensor)]  # backward also reads sizes
        watchers = [watcher_of(tensor) for tensor in watched if _is_plain(tensor)]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values), *watchers)
        # A subclass cannot have a watcher, so note its version. Held, an output on demand would keep its operands.
        self._subclasses = [(weakref.ref(x), version_of(x)) for x in watched if not _is_plain(x) and has_data(x)]
        # One without a gradient is given to the graph as a detached twin, which nothing else holds.
        self._twins = [each for each in subclasses if isinstance(each, Tensor) and not each.requires_grad]
        self._numbers = {index: value for index, value in enumerate(values) if not isinstance(value, Tensor)}
        self._count = len(values)

    def take(self, ctx: Any) -> list[Any]:
        values = [self._numbers.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors[: self._count])]
        for reference, version in self._subclasses:
            if (tensor := reference()) is not None and version_of(tensor) != version:
                raise modified(f"a tensor of shape {list(tensor.shape)}")
        release_saved_tensors(ctx)
        self._twins = self._twins if graph_is_kept() else []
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
