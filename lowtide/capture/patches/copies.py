"""Tells a module's attributes when the module is copied, so that a copy does not run the original's `forward`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from lowtide.patching import Need, declare_wrapper


class BoundToModule(ABC):
    """An attribute that stands for a method. Python binds a class's method to each copy by itself, but not this."""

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


def _set_state(set_state: Any, copy: nn.Module, state: dict[str, Any]) -> None:
    set_state(copy, state)
    _tell(copy, is_replica=False)


def _replicate(replicate: Any, module: nn.Module) -> nn.Module:
    replica = replicate(module)
    _tell(replica, is_replica=True)
    return replica


declare_wrapper(nn.Module, "__setstate__", _set_state, lambda: True, Need.COPIES)
declare_wrapper(nn.Module, "_replicate_for_data_parallel", _replicate, lambda: True, Need.COPIES)
