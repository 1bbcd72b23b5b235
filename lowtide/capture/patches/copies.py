"""Tells a module's attributes when the module is copied, so that a copy does not run the original's `forward`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import FrameType
from typing import Any

import torch
from torch import nn

from lowtide.patching import Need, declare_wrapper


class BoundToModule(ABC):
    """An attribute that stands for a method. Python binds a class's method to each copy by itself, but not this."""

    module: nn.Module

    @abstractmethod
    def rebind(self, copy: nn.Module, name: str, *, is_replica: bool) -> None:
        """`copy` has just got this object as its attribute `name`."""


def shares_hooks(copy: nn.Module, original: nn.Module) -> bool:
    """A shallow copy and a replica do. A deep copy does not."""
    return vars(copy)["_forward_hooks"] is vars(original).get("_forward_hooks")


def _tell(copy: nn.Module, *, is_replica: bool) -> None:
    for name, value in list(vars(copy).items()):
        if issubclass(type(value), BoundToModule):
            value.rebind(copy, name, is_replica=is_replica)


def adopt_if_cloned(module: nn.Module) -> bool:
    """Treat a module as a replica if it was made by copying `__dict__`, as MAML's clones are. That calls nothing."""
    forward: Any = vars(module).get("forward")
    if not issubclass(type(forward), BoundToModule) or forward.module is module:
        return False
    for part in module.modules():
        _tell(part, is_replica=True)
    return vars(module).get("forward") is not forward


@torch.compiler.disable
def adopted_caller(frame: FrameType) -> nn.Module | None:
    """The clone whose `__call__` runs in `frame`, if it had the original's `forward` until now."""
    caller = frame.f_locals.get("self") if frame.f_globals is vars(torch.nn.modules.module) else None
    return caller if isinstance(caller, nn.Module) and adopt_if_cloned(caller) else None


def _set_state(set_state: Any, copy: nn.Module, state: dict[str, Any]) -> None:
    set_state(copy, state)
    _tell(copy, is_replica=False)


def _replicate(replicate: Any, module: nn.Module) -> nn.Module:
    replica = replicate(module)
    _tell(replica, is_replica=True)
    return replica


declare_wrapper(nn.Module, "__setstate__", _set_state, lambda: True, Need.COPIES)
declare_wrapper(nn.Module, "_replicate_for_data_parallel", _replicate, lambda: True, Need.COPIES)
