"""Optimizer state that lives on the host between its updates, as `Hosted` tensors.

A plan moves those that exist like any other hosted input. What a traced step makes anew is marked with the op `evict`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.hosting.tensor import Hosted, evicted, on_host, send_to_host
from lowtide.patching import Need, install_patches
from lowtide.policy import policy
from lowtide.runtime.optimizers import offloaded, weights_of

_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("evict(Tensor state) -> Tensor")
_library.impl("evict", evicted, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::evict", torch.empty_like, lib=_library)
_FEWEST = policy().fewest_hosted


def offload_state(optimizer: Optimizer) -> None:
    """Its present state moves now, and new state as it is made."""
    if optimizer not in offloaded:
        install_patches(Need.HOSTING)
        optimizer.register_load_state_dict_pre_hook(_hosted_while_loading)
        optimizer.register_state_dict_post_hook(_plain_for_saving)
        offloaded.add(optimizer)
    for weight in weights_of(optimizer):
        state = optimizer.state.get(weight)
        for entry in filter(_is_large, state.values() if isinstance(state, dict) else ()):
            send_to_host(entry, weight.device)  # in place, since a step or a trace that is under way may hold it


def step_offloaded(step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    before = {place: state[place[1]] for place, state in _large_state(optimizer)}
    result = step(optimizer, *args, **kwargs)
    for place, state in _large_state(optimizer):
        if place not in before or state[place[1]] is not before[place]:
            state[place[1]] = torch.ops.lowtide.evict(state[place[1]])
    return result


def _is_large(entry: Any) -> bool:
    """To Dynamo, a hosted tensor is a plain one too."""
    if type(entry) is not Tensor or entry.layout is not torch.strided or entry.is_complex():
        return False
    return entry.numel() >= _FEWEST * (4 if entry.ndim < 2 else 1)


def _large_state(optimizer: Optimizer) -> Iterator[tuple[tuple[int, str], dict[str, Any]]]:
    for index, weight in enumerate(weights_of(optimizer)):
        if weight in optimizer.state:
            state = optimizer.state[weight]
            yield from [((index, key), state) for key, entry in state.items() if _is_large(entry)]


def _hosted_while_loading(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch would move all of it to the weights' device. `saved` is already a shallow copy."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    weights = dict(zip(keys, weights_of(optimizer), strict=False))

    def hosted(entry: Any, weight: Tensor) -> Any:
        if not _is_large(entry):
            return entry
        return evicted(entry.to(weight.dtype) if weight.is_floating_point() else entry, weight.device)

    saved["state"] = {
        key: {name: hosted(x, weights[key]) for name, x in state.items()} if key in weights else state
        for key, state in saved["state"].items()
    }


def _plain_for_saving(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    def plain(state: dict[str, Any]) -> dict[str, Any]:
        return {name: on_host(entry) if isinstance(entry, Hosted) else entry for name, entry in state.items()}

    saved["state"] = {key: plain(x) if isinstance(x, dict) else x for key, x in saved["state"].items()}
