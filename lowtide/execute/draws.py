"""Recording and replaying draws."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from lowtide.compat.generators import distance, with_generator
from lowtide.execute.intrinsics import random_state
from lowtide.graph.ir import leaves

_REMEMBERED_SHAPES = 1024
_CPU = torch.device("cpu")
# A GPU's kernels load at most this many bytes at once, if the address is a multiple of that.
_ALIGNMENT = 32


class Draw:
    """`record` calls `target`, and gives a state followed by the results. `replay` repeats the call from that state."""

    def __init__(self, target: Any, device: torch.device) -> None:
        from_generator = with_generator(target, device)
        way = _OwnDraw(target, from_generator, device) if from_generator else _BorrowedDraw(target)
        self.record, self.replay = way.record, way.replay


class _OwnDraw:
    """It is replayed from a generator of its own. The global one is read but never set, since other threads use it.

    Which element gets which number depends on the layout of the first operand, and backward may get that operand as a
    copy. So the state ends with that layout, unless it is contiguous and aligned.
    """

    def __init__(self, target: Any, from_generator: Callable[..., Any], device: torch.device) -> None:
        self._target, self._from_generator, self._device = target, from_generator, device
        # How far the draw moves a generator, by the layout of its arguments.
        self._distances: dict[tuple[Any, ...], int | None] = {}

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        is_alone = threading.active_count() == 1
        state = random_state(self._device)
        results = self._target(*args, **kwargs)
        if not is_alone:
            key = tuple(map(_description, leaves((args, kwargs))))
            moved = distance(state, random_state(self._device), self._device)
            # If another thread may have drawn after the state was read, draw again from that state, so that they match.
            if moved is None or moved != self._distances.get(key):
                del results
                generator = Generator(self._device).set_state(state)
                results = self._from_generator(*args, **{**kwargs, "generator": generator})
                if len(self._distances) >= _REMEMBERED_SHAPES:
                    self._distances.clear()
                if (own := distance(state, generator.get_state(), self._device)) is not None:
                    self._distances[key] = own
        if layout := _layout(args[0]):
            state = torch.cat([state, state.new_tensor(layout)])
        return state, *leaves(results)

    def replay(self, state: Tensor, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        layout = state[self._state_length :].tolist()
        if layout != _layout(first):
            first = _laid_out(first, layout)
        generator = Generator(self._device).set_state(_from_its_start(state[: self._state_length]))
        return self._from_generator(first, *args, **{**kwargs, "generator": generator})

    @cached_property
    def _state_length(self) -> int:
        return len(Generator(self._device).get_state())


class _BorrowedDraw:
    """A call that may draw, and takes no generator. As under eager's checkpoint, its replay borrows the global ones.

    The state is all zeros if the call drew nothing. The generators are then left alone.
    """

    def __init__(self, target: Any) -> None:
        self._target = target

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        devices = _devices_of((args, kwargs))
        state = torch.cat([random_state(device) for device in devices])
        results = self._target(*args, **kwargs)
        if torch.equal(state, torch.cat([random_state(device) for device in devices])):
            state.zero_()
        return state, *leaves(results)

    def replay(self, state: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not state.any():
            return self._target(*args, **kwargs)
        devices = _devices_of((args, kwargs))
        present = [random_state(device) for device in devices]
        try:
            _set_states(devices, state.split([len(each) for each in present]))
            return self._target(*args, **kwargs)
        finally:
            _set_states(devices, present)


def _devices_of(arguments: Any) -> list[torch.device]:
    """The host is always among them: a GPU's op may draw its seed there."""
    named = (leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves(arguments))
    return list(dict.fromkeys([_CPU, *(each for each in named if isinstance(each, torch.device))]))


def _set_states(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    for device, state in zip(devices, map(_from_its_start, states), strict=True):
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def _from_its_start(state: Tensor) -> Tensor:
    """`set_state` reads from the start of the storage, and a saved-tensor hook may hand back a slice."""
    return state.clone() if state.storage_offset() else state


def _layout(operand: Any) -> list[int]:
    """The elements by which it is misaligned, and then its dimensions from the outermost. Empty for the usual case."""
    if not isinstance(operand, Tensor):
        return []
    offset = 0 if operand.is_cpu else operand.data_ptr() % _ALIGNMENT // operand.itemsize
    if operand.is_contiguous() and not offset:
        return []
    strides = torch.empty_like(operand, device="meta").stride()
    order = sorted(range(operand.dim()), key=lambda dim: -strides[dim])
    if not operand.is_cpu and not operand.permute(order).is_contiguous():
        offset = 1  # a GPU takes the same kernel for a tensor with gaps as for a misaligned one
    return [offset, *order]


def _laid_out(operand: Tensor, layout: list[int]) -> Tensor:
    offset, *order = layout or [0, *range(operand.dim())]
    memory = operand.new_empty(offset + operand.numel())[offset:].view([operand.size(dim) for dim in order])
    return memory.permute([order.index(dim) for dim in range(len(order))]).copy_(operand)


def _description(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.storage_offset()
    return argument
