"""Takes `offload="optimizer"` from the code that it was given to, to the optimizers that train that code's weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lowtide.capture.host_state import is_offloaded, offload_state
from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.unwrapping import is_traceable_wrapper_subclass
from lowtide.errors import LowtideError, warn_once
from lowtide.patching import Need, install_patches
from lowtide.runtime import optimizers, steps
from lowtide.runtime.optimizers import weights_of
from lowtide.runtime.storages import storages_in
from lowtide.units import size_text

# Less state than this may stay on the device without a word.
_NEGLIGIBLE_BYTES = 1 << 20

_chosen = WeakIdKeyDictionary()


def listen() -> None:
    optimizers.early_listeners.append(offload_if_chosen)
    steps.run_listeners.append(_before_run)


def offload_state_of(weights: Iterable[Tensor]) -> None:
    """Their optimizers are offloaded now, or when they are made. None may be in the middle of a step."""
    _choose(weights)
    for optimizer in list(optimizers.existing):
        offload_if_chosen(optimizer)


def choose_among(inputs: Iterable[Any]) -> None:
    """For a graph that is being compiled. It may run inside a step, so their state moves when the next one begins."""
    _choose(each for each in inputs if isinstance(each, nn.Parameter) and not is_traceable_wrapper_subclass(each))


def offload_if_chosen(optimizer: Optimizer) -> None:
    if _chosen and any(weight in _chosen for weight in weights_of(optimizer)):
        offload_state(optimizer)
        _warn_of_what_stays(optimizer)


def _before_run(run: steps.Run, args: Sequence[Any]) -> None:
    """One graph may serve many models, so each run chooses its own weights."""
    if not run.program.options.offloads("optimizer"):
        return
    weights = [arg for arg in args if isinstance(arg, nn.Parameter) and arg.requires_grad]
    _choose([*weights, *run.program.callers.sharded.shards()])
    if run.has_data and run.is_update:
        updated = set(weights)
        owners = [each for each in list(optimizers.existing) if not updated.isdisjoint(weights_of(each))]
        if not any(map(is_offloaded, owners)):
            raise LowtideError(
                'offload="optimizer" cannot reach the state of this update. It needs a torch.optim.Optimizer, and '
                "apply_passes on that optimizer or on the function that steps it, in place of torch.compile."
            )
        for owner in filter(is_offloaded, owners):
            _warn_of_what_stays(owner)


def _choose(weights: Iterable[Tensor]) -> None:
    install_patches(Need.OPTIMIZERS)
    install_patches(Need.OFFLOADING)
    for weight in weights:
        if weight.requires_grad and is_traceable_wrapper_subclass(weight):
            raise LowtideError(
                f'offload="optimizer" cannot move the state of a weight that is a {type(weight).__name__}. Under '
                "FSDP2, give fully_shard offload_policy=CPUOffloadPolicy() instead."
            )
        _chosen[weight] = None


def _warn_of_what_stays(optimizer: Optimizer) -> None:
    entries = (entry for state in optimizer.state.values() if isinstance(state, dict) for entry in state.values())
    staying = storages_in(tree_leaves([entry for entry in entries if type(entry) is not Tensor]))
    if (nbytes := sum(staying.values())) > _NEGLIGIBLE_BYTES:
        warn_once(
            f"state of {type(optimizer)}",
            f'offload="optimizer" leaves {size_text(nbytes)} of the state of {type(optimizer).__name__} on the device. '
            "It moves only plain tensors, and not those in lists or dicts.",
        )
