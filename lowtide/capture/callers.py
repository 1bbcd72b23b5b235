"""Finds out, from the modules that are being called, whether a graph is one layer of many."""

from __future__ import annotations

import inspect

from torch import nn

from lowtide.compat.frames import modules_being_called
from lowtide.compat.fsdp import Sharded
from lowtide.runtime.joint import Callers
from lowtide.runtime.storages import storages_of


def callers_of_next_graph() -> Callers:
    """Hooks between the layers, such as FSDP2's, end the graph. One graph then serves all the equal layers."""
    modules = modules_being_called()
    sharded = Sharded(modules)
    calls = next(filter(None, map(_equal_layers, modules, modules[1:])), 1)
    if calls == 1:
        return Callers(sharded)
    weights = sharded.shards() or _weights_of(modules[-1])
    held = sum((1 + weight.requires_grad) * each.nbytes() for weight in weights for each in storages_of(weight))
    return Callers(sharded, calls, held)


def _equal_layers(layer: nn.Module, caller: nn.Module) -> int:
    """0 unless `layer` is in a list. A layer that was given to `apply_passes` by itself has a graph of its own."""
    lists = (each for each in caller.modules() if isinstance(each, (nn.ModuleList, nn.ModuleDict, nn.Sequential)))
    home = next((each for each in lists if any(child is layer for child in each.children())), None)
    if home is None or "forward" in vars(layer):
        return 0
    kind = _kind(layer)
    return sum(_kind(each) == kind for each in home.children())


def _kind(layer: nn.Module) -> object:
    """Not its class, since FSDP2 may make a new one for each layer."""
    return inspect.getattr_static(type(layer), "forward"), [each.shape for each in _weights_of(layer)]


def _weights_of(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
