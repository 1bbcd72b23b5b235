"""Takes the choice of what waits on the host to the moments that need it, and to the optimizers that it concerns."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowtide.capture.host_state import offload_state
from lowtide.compat.dispatch import tree_leaves
from lowtide.errors import LowtideError, warn_once
from lowtide.hosting import choices
from lowtide.hosting.tensor import Hosted, on_host
from lowtide.options import Options
from lowtide.patching import Need, declare_wrapper, install_patches
from lowtide.runtime import optimizers, steps
from lowtide.runtime.optimizers import offloaded, weights_of
from lowtide.runtime.placement import OutOfRoom, choose_among, make_room, place, take_back
from lowtide.runtime.storages import storages_in
from lowtide.units import size_text

# Less state than this may stay on the device without a word.
_NEGLIGIBLE_BYTES = 1 << 20

_models: WeakKeyDictionary[nn.Module, Options] = WeakKeyDictionary()


def listen() -> None:
    optimizers.first_listeners.append(_place_for)
    optimizers.early_listeners.append(offload_if_chosen)
    optimizers.listeners.append(offload_if_chosen)
    steps.run_listeners.append(_before_run)


def follow(model: nn.Module, options: Options) -> None:
    """Place its weights now if they are on their device, and otherwise as they move there, or at its first call."""
    if _models.get(model, options) != options:
        take_back(model.parameters(), options)
    _models[model] = options
    choose_among(model.parameters(), options)
    if torch.accelerator.is_available():
        install_patches(Need.MOVING)
    _place_if_settled(model, options, trains=False)


def place_where_they_are(tensors: Iterable[Any], options: Options, *, trains: bool) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for weight in (each for each in tensors if isinstance(each, nn.Parameter)):
        by_device.setdefault(weight.device, []).append(weight)
    for device, weights in by_device.items():
        place(weights, device, options, trains=trains)


def making_room(run: Callable[..., Any], lifted: Sequence[Tensor]) -> Callable[..., Any]:
    """If no plan fits, more goes to the host, and the call starts again."""

    def call(*args: Any) -> Any:
        while True:
            try:
                return run(*args)
            except OutOfRoom as raised:
                program = raised.program
            gc.collect()  # the call's autograd nodes hold the weights
            program.may_ask_for_room = make_room([*lifted, *args], program.device, trains=program.trains)

    return call


def offload_if_chosen(optimizer: Optimizer) -> None:
    if choices.has_any() and any(choices.is_chosen(weight, "optimizer") for weight in weights_of(optimizer)):
        offload_state(optimizer)
        _warn_of_what_stays(optimizer)


def _place_if_settled(model: nn.Module, options: Options, *, trains: bool) -> None:
    """A model on the CPU may be about to move to an accelerator."""
    may_move = torch.accelerator.is_available()
    place_where_they_are((x for x in model.parameters() if not (may_move and x.is_cpu)), options, trains=trains)


def _place_for(optimizer: Optimizer) -> None:
    """A new optimizer may be about to load its state."""
    weights = set(weights_of(optimizer))
    for model, options in list(_models.items()):
        if not weights.isdisjoint(model.parameters()):
            _place_if_settled(model, options, trains=True)


def _moving(
    apply: Callable[..., Any], module: nn.Module, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """`Module._apply`, behind `to` and `cuda`. A weight that will not fit stays on the host."""
    if (options := _models.get(module)) is not None and (first := next(module.parameters(), None)) is not None:
        device = change(torch.empty(0, device=first.device)).device
        if device.type not in ("cpu", "meta"):
            place(module.parameters(), device, options, trains=False)
    return apply(module, change, *args, **kwargs)


def _changing_hosted(
    apply: Callable[..., Any], module: nn.Module, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """torch would put a new parameter in place of a hosted one, which would lose its ties and its optimizer."""

    def in_place(tensor: Tensor) -> Tensor:
        if (changed := change(tensor)) is tensor or not isinstance(tensor, Hosted):
            return changed
        tensor.data = changed
        return tensor

    return apply(module, in_place, *args, **kwargs)


def _saving(save: Callable[..., None], module: nn.Module, entries: Any, prefix: str, keep_vars: bool) -> None:
    save(module, entries, prefix, keep_vars)
    for name, weight in () if keep_vars else module.named_parameters(prefix[:-1], False, remove_duplicate=False):
        if isinstance(weight, Hosted) and name in entries:
            entries[name] = on_host(weight)


def _before_run(run: steps.Run, args: Sequence[Any]) -> None:
    """One graph may serve many models, so each run chooses its own weights."""
    options = run.program.options
    if not options.offloads("optimizer"):
        return
    weights = [arg for arg in args if isinstance(arg, nn.Parameter) and arg.requires_grad]
    if fresh := [x for x in (*weights, *run.program.callers.sharded.shards()) if not choices.is_chosen(x, "optimizer")]:
        choose_among(fresh, options)
    if run.has_data and run.is_update:
        updated = set(weights)
        owners = [each for each in list(optimizers.existing) if not updated.isdisjoint(weights_of(each))]
        if not any(each in offloaded for each in owners):
            raise LowtideError('offload="optimizer" cannot reach the state of this update: it needs an Optimizer.')


def _warn_of_what_stays(optimizer: Optimizer) -> None:
    entries = (entry for state in optimizer.state.values() if isinstance(state, dict) for entry in state.values())
    staying = storages_in(tree_leaves([entry for entry in entries if type(entry) is not Tensor]))
    if (nbytes := sum(staying.values())) > _NEGLIGIBLE_BYTES:
        warn_once(
            f"state of {type(optimizer)}",
            f'offload="optimizer" leaves {size_text(nbytes)} of the state of {type(optimizer).__name__} on the device. '
            "It moves only plain tensors, and not those in lists or dicts.",
        )


declare_wrapper(nn.Module, "_apply", _moving, lambda: True, Need.MOVING)
declare_wrapper(nn.Module, "_apply", _changing_hosted, lambda: True, Need.HOSTING)
declare_wrapper(nn.Module, "_save_to_state_dict", _saving, lambda: True, Need.HOSTING)
