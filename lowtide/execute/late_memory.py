"""Memory that is allocated and filled when it is first asked for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from lowtide.compat.subclass import on_real_tensors

_filling = threading.RLock()


class LateMemory:
    """Memory that `compute` fills on first use. Until then `compute` holds `pinned` bytes. `like` gives the layout.

    Without `compute`, its owner calls `fill_with`.
    """

    def __init__(self, compute: Callable[[], Tensor] | None, like: Tensor, device: torch.device, pinned: int) -> None:
        self.like, self.device, self.pinned = like, device, pinned
        self._compute, self.is_filled = compute, False
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._source: LateMemory | None = None
        self._copies: WeakSet[LateMemory] = WeakSet()

    def on_its_stream(self) -> AbstractContextManager[Any]:
        """Fill on the stream that made the operands, because the allocator will reuse their memory on that stream."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def fill_with(self, contents: Tensor) -> None:
        with _filling:
            if not self.is_filled:
                if contents.stride() != self.like.stride() or contents.storage_offset():
                    contents = contents.new_empty_strided(self.like.shape, self.like.stride()).copy_(contents)
                self._storage, self._compute, self._source, self.is_filled = (
                    contents.untyped_storage(),
                    None,
                    None,
                    True,
                )

    def copy(self, view: Tensor, change: Callable[[Tensor], Tensor], like: Tensor) -> LateMemory:
        """Late memory for `change(view)`.

        It is filled together with this memory, so it never sees a later write here.
        """
        copy = LateMemory(lambda: change(_placed(self._storage, view)), like, self.device, self.pinned)
        with _filling:
            copy._source, copy._stream = self, self._stream
            self._copies.add(copy)
        return copy

    def tensor(self, view: Tensor, *, is_inference: bool) -> Tensor:
        """The real tensor with the offset, shape, strides and type of `view`."""
        with _filling, on_real_tensors():
            first = self
            while first._source is not None:
                first = first._source
            with self.on_its_stream():
                first._fill()
            if self._stream is not None:
                torch.cuda.current_stream(self.device).wait_stream(self._stream)
            with torch.inference_mode(is_inference):
                return _placed(self._storage, view)

    def _fill(self) -> None:
        if self._compute is not None:
            self.fill_with(self._compute())
        for copy in list(self._copies):
            copy._fill()


def _placed(storage: UntypedStorage, view: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    return empty.set_(storage, view.storage_offset(), view.shape, view.stride())  # type: ignore[call-overload]
