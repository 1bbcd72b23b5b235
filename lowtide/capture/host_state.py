"""Optimizer state that lives on the host between its updates.

A traced step brings each tensor to its parameter's device and takes it back with the ops `fetch` and `evict`, which
the passes move next to its update. A step that runs eagerly does the same from hooks, for all of the state at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.compat.optimizers import hooks_before_step
from lowtide.execute import homes, host
from lowtide.runtime.optimizers import offloaded

# A tensor with fewer elements is not worth moving.
_FEWEST = 1 << 14

# For each entry of the state, its tensor on the host and the copy on the device that replaces it during a step.
Moved = dict[tuple[int, str], tuple[Tensor, Tensor]]

_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("fetch(Tensor home, Device device) -> Tensor")
_library.define("evict(Tensor state) -> Tensor")
_library.impl("fetch", host.fetch, "CompositeExplicitAutograd")
_library.impl("evict", host.evict, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::fetch", lambda home, device: torch.empty_like(home, device=device), lib=_library)
torch.library.register_fake("lowtide::evict", lambda state: torch.empty_like(state, device="cpu"), lib=_library)


def offload_state(optimizer: Optimizer) -> None:
    if not is_offloaded(optimizer):
        moves = EagerMoves()
        optimizer.register_step_pre_hook(moves)
        optimizer.register_step_post_hook(EagerMoves(moves))
        optimizer.register_load_state_dict_post_hook(_evict_all)
        _evict_all(optimizer)
    offloaded.add(optimizer)


def is_offloaded(optimizer: Optimizer) -> bool:
    return any(isinstance(hook, EagerMoves) for hook in hooks_before_step(optimizer))


def step_offloaded(step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    moved = _bring(optimizer)
    result = step(optimizer, *args, **kwargs)
    _take_back(optimizer, moved)
    return result


class EagerMoves:
    """The hooks that move state for an eager step. A traced step skips them.

    `EagerMoves()` is the hook before the step, and `EagerMoves(that_hook)` the one after it.
    """

    def __init__(self, before: EagerMoves | None = None) -> None:
        self.before = before
        self.moved: list[Moved | None] = []  # a stack: a step that calls its base class's runs the hooks twice

    @torch.compiler.disable
    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        if self.before is None:
            self.moved.append(None if self.moved else _bring(optimizer))
        # The stack is empty if the hooks were added during this step.
        elif self.before.moved and (moved := self.before.moved.pop()) is not None:
            _take_back(optimizer, moved)


def _bring(optimizer: Optimizer) -> Moved:
    moved = {}
    for place, parameter, state in _large_state(optimizer):
        home = state[place[1]]
        if home.is_cpu:
            in_reach = parameter.is_cpu and not torch.compiler.is_dynamo_compiling()
            state[place[1]] = home if in_reach else torch.ops.lowtide.fetch(home, parameter.device)
            moved[place] = home, state[place[1]]
    return moved


def _take_back(optimizer: Optimizer, moved: Moved) -> None:
    for place, _, state in _large_state(optimizer):
        present = state[place[1]]
        if place not in moved or present is not moved[place][1]:
            state[place[1]] = torch.ops.lowtide.evict(present)
        elif present is not moved[place][0]:
            state[place[1]] = moved[place][0]
            # The passes turn this pair into one transfer. Run eagerly, it would make a second home each time.
            moved[place][0].copy_(torch.ops.lowtide.evict(present) if torch.compiler.is_compiling() else present)


def _evict_all(optimizer: Optimizer) -> None:
    for (_, key), _, state in _large_state(optimizer):
        if not homes.is_home(state[key]):
            state[key] = host.evict(state[key])


def _large_state(optimizer: Optimizer) -> list[tuple[tuple[int, str], Tensor, dict[str, Any]]]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [
        ((index, key), parameter, optimizer.state[parameter])
        for index, parameter in enumerate(parameters)
        if parameter in optimizer.state
        for key, value in optimizer.state[parameter].items()
        if type(value) is Tensor and value.layout is torch.strided and value.numel() >= _FEWEST
    ]
