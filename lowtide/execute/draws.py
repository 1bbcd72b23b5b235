"""Recording and replaying draws. The global generator is read but never set, because other threads use it too."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from lowtide.compat.generators import distance, with_generator
from lowtide.execute.intrinsics import random_state
from lowtide.graph.ir import leaves

_REMEMBERED_SHAPES = 1024


class Draw:
    def __init__(self, target: Any, device: torch.device) -> None:
        from_generator = with_generator(target, device)
        assert from_generator
        self._target, self._device = target, device
        self._from_generator: Callable[..., Any] = from_generator
        # How far the draw moves a generator, by the layout of its arguments.
        self._distances: dict[tuple[Any, ...], int | None] = {}

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Make the draw. Returns a generator state from which `replay` repeats it, followed by its results."""
        is_alone = threading.active_count() == 1
        state = random_state(self._device)
        results = self._target(*args, **kwargs)
        if not is_alone:
            key = tuple(map(_layout, leaves((args, kwargs))))
            moved = distance(state, random_state(self._device), self._device)
            # If another thread may have drawn after the state was read, draw again from that state, so that they match.
            if moved is None or moved != self._distances.get(key):
                del results
                generator = self._generator_at(state)
                results = self._from_generator(*args, **{**kwargs, "generator": generator})
                if len(self._distances) >= _REMEMBERED_SHAPES:
                    self._distances.clear()
                if (own := distance(state, generator.get_state(), self._device)) is not None:
                    self._distances[key] = own
        return state, *leaves(results)

    def replay(self, state: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._from_generator(*args, **{**kwargs, "generator": self._generator_at(state)})

    def _generator_at(self, state: Tensor) -> Generator:
        # `set_state` reads from the start of the storage, and a saved-tensor hook may hand back a slice.
        return Generator(self._device).set_state(state.clone() if state.storage_offset() else state)


def _layout(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.storage_offset()
    return argument
