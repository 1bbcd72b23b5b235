"""Chooses which weights, gradients and optimizer state wait on the host.

What `offload` names always does. Under a limit, more follows, a kind at a time: first by counting what the job will
hold, and again whenever no plan fits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.compat.dataless import has_data
from lowtide.compat.unwrapping import is_wrapper, plain_tensors_in
from lowtide.errors import LowtideError, warn_once
from lowtide.graph.ir import Graph, Hosting
from lowtide.hosting import choices
from lowtide.hosting.homes import require_room
from lowtide.hosting.tensor import Hosted, bring_back, can_be_hosted, send_to_host
from lowtide.options import Options
from lowtide.patching import Need, install_patches
from lowtide.policy import policy
from lowtide.runtime import optimizers
from lowtide.runtime.held import allocated_bytes, free_bytes
from lowtide.runtime.job import Job, full_bytes
from lowtide.units import size_text

# In the order of what they cost. A frozen weight's transfers hide behind its own layer, and never go back.
_KINDS = ("frozen", "optimizer", "gradients", "weights")
KIND_NAMES = {
    "frozen": "frozen weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "weights": "weights",
}


class OutOfRoom(Exception):
    """Raised in place of running a graph that does not fit, before anything has changed."""

    def __init__(self, program: Any) -> None:
        self.program = program


class Placed(NamedTuple):
    """`Hosting`, by the positions of a graph's inputs."""

    inputs: tuple[int, ...] = ()
    gradients: frozenset[int] = frozenset()
    stashes: bool = False

    @classmethod
    def of(cls, inputs: Sequence[Any], *, has_backward: bool) -> Placed:
        hosted = tuple(at for at, each in enumerate(inputs) if choices.is_on_host(each))
        if not choices.has_any():
            return cls(hosted)
        gradients = (at for at, each in enumerate(inputs) if has_backward and choices.is_chosen(each, "gradients"))
        return cls(hosted, frozenset(gradients), any(choices.is_chosen(each, "activations") for each in inputs))

    def hosting_of(self, graph: Graph) -> Hosting:
        return Hosting(tuple(graph.inputs[at] for at in self.inputs), self.gradients, self.stashes)


def place(tensors: Iterable[Any], device: torch.device, options: Options, *, trains: bool) -> None:
    """Move what the options ask for, and what cannot fit. The weights among `tensors` are to be used on `device`."""
    model = _Model(tensors, device, trains=trains)
    asked = [kind for kind in _KINDS if options.offloads("weights" if kind == "frozen" else kind)]
    model.move(asked, is_asked=True)
    if model.worth_moving() and (limit := model.limit(options)) is not None:
        model.move(kinds_to_move(model.worth_moving(), model.total(), limit, model.largest), is_asked=False)


def kinds_to_move(sizes: Mapping[str, int], total: int, limit: int, largest: int) -> list[str]:
    """The first of `sizes`, if a job that holds `total` bytes is over the limit. `largest` is its largest weight."""
    kinds, enough = [], policy().resident_share * limit - 3 * largest if total > limit else total
    for kind, nbytes in sizes.items():
        if total > enough:
            kinds.append(kind)
        total -= nbytes
    return kinds


def choose_among(tensors: Iterable[Any], options: Options) -> None:
    """Only the kinds that move no weight, for a model that may not be on its device yet."""
    model = _Model(tensors, torch.device("cpu"), trains=True)
    model.mark([kind for kind in ("optimizer", "gradients") if options.offloads(kind)])


def take_back(tensors: Iterable[Any], options: Options) -> None:
    """Undo earlier options, as far as the device has room. An optimizer that has been offloaded stays so."""
    choices.forget(weights := _weights_among(tensors))
    if (hosted := [each for each in weights if isinstance(each, Hosted)]) and not options.offloads("weights"):
        limit = _Model(weights, hosted[0].device, trains=False).limit(options)
        for weight in hosted if limit is None or full_bytes(weights) <= limit else ():
            bring_back(weight)


def can_make_room(args: Iterable[Any], device: torch.device, *, trains: bool) -> bool:
    return bool(_Model(args, device, trains=trains).worth_moving())


def make_room(args: Iterable[Any], device: torch.device, *, trains: bool) -> bool:
    """Move one more kind. False if nothing could move."""
    model = _Model(args, device, trains=trains)
    before = model.worth_moving()
    model.move(list(before)[:1], is_asked=False)
    return model.worth_moving() != before


def _weights_among(tensors: Iterable[Any]) -> list[Tensor]:
    return list({id(each): each for each in tensors if isinstance(each, nn.Parameter)}.values())


def _is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh")


class _Model:
    """A quantised weight may be a subclass around plain tensors, which are then the ones that move."""

    def __init__(self, tensors: Iterable[Any], device: torch.device, *, trains: bool) -> None:
        self._device, self._all = device, [x for x in _weights_among(tensors) if not nn.parameter.is_lazy(x)]
        weights = [each for each in self._all if has_data(each) and not _is_sharded(each)]
        self._trained = [each for each in weights if trains and each.requires_grad and not is_wrapper(each)]
        self._parts = [part for each in weights for part in plain_tensors_in(each)]
        self.largest = max((each.nbytes for each in self._parts if each.layout is torch.strided), default=0)

    def limit(self, options: Options) -> int | None:
        """The bytes that this model's tensors may take. "min" has no limit, since it asks for no host."""
        if options.budget == "min":
            return None
        job = Job.of(self._trained)
        present = [x for each in self._parts for x in (each, each.grad) if x is not None and x.device == self._device]
        own = sum(each.nbytes for each in present if can_be_hosted(each)) + job.state - job.to_come
        if isinstance(options.budget, int):
            return options.budget - max(0, allocated_bytes(self._device) - own)
        return None if (free := free_bytes(self._device)) is None else free + own

    def total(self) -> int:
        job = Job.of(self._trained)
        return full_bytes(each for each in self._parts if not isinstance(each, Hosted)) + job.gradients + job.state

    def worth_moving(self) -> dict[str, int]:
        """The bytes that each kind would free. Two of its tensors would be on the device all the same."""
        sizes = {kind: self._bytes_of(kind) for kind in _KINDS} if self._is_large() else {}
        return {kind: n for kind, n in sizes.items() if n - 2 * self.largest >= policy().least_moved_bytes}

    def move(self, kinds: Sequence[str], *, is_asked: bool) -> None:
        if not kinds:
            return
        self._refuse_shards(kinds if is_asked else ())
        sizes = {kind: nbytes for kind in kinds if (nbytes := self._bytes_of(kind))}
        leaving = [each for kind in ("frozen", "weights") if kind in kinds for each in self._members(kind)]
        in_ram = sum(each.nbytes for each in leaving if each.is_cpu and self._device.type != "cpu")
        require_room(sum(sizes.values()) - in_ram, self._device, " and ".join(map(KIND_NAMES.__getitem__, sizes)))
        if leaving:
            install_patches(Need.HOSTING)
        if held := [each for each in leaving if not send_to_host(each, self._device)]:
            warn_once(
                "weights held",
                f"{size_text(full_bytes(held))} of weights cannot go to the host, since an autograd graph, a view, DDP "
                "or TorchScript holds them. Call apply_passes on the model before any of those has it.",
            )
        if leaving and self._device.type == "cuda":
            torch.cuda.empty_cache()
        choices.choose(leaving if is_asked else self._parts, "weights" if is_asked else "activations")
        self.mark(kinds)

    def mark(self, kinds: Sequence[str]) -> None:
        self._refuse_shards(kinds)
        if "gradients" in kinds:
            choices.choose(trained := self._members("gradients"), "gradients")
            for gradient in (each.grad for each in trained if each.grad is not None and can_be_hosted(each.grad)):
                send_to_host(gradient)
        if "optimizer" in kinds:
            choices.choose((each for each in self._all if each.requires_grad), "optimizer")
        if kinds:
            install_patches(Need.OPTIMIZERS)
            install_patches(Need.OFFLOADING)
            for optimizer in list(optimizers.existing):
                optimizers.prepare(optimizer)

    def _is_large(self) -> bool:
        """A quick test. Optimizers keep up to three tensors for a weight."""
        return (
            3 * sum(each.nbytes for each in self._parts if each.layout is torch.strided) >= policy().least_moved_bytes
        )

    def _members(self, kind: str) -> list[Tensor]:
        """The weights for which this kind is still on the device."""
        if kind in ("optimizer", "gradients"):
            large = (each for each in self._trained if isinstance(each, Hosted) or can_be_hosted(each))
            return [each for each in large if not choices.is_chosen(each, kind)]
        return [each for each in self._parts if can_be_hosted(each) and each.requires_grad == (kind == "weights")]

    def _bytes_of(self, kind: str) -> int:
        return Job.of(self._members(kind)).state if kind == "optimizer" else full_bytes(self._members(kind))

    def _refuse_shards(self, kinds: Sequence[str]) -> None:
        for weight in (each for each in self._all if kinds and is_wrapper(each)):
            if _is_sharded(weight) or (weight.requires_grad and "optimizer" in kinds):
                raise LowtideError(
                    f"offload cannot move the {KIND_NAMES[kinds[-1]]} of a {type(weight).__name__}. Under FSDP2, give "
                    "fully_shard offload_policy=CPUOffloadPolicy() instead."
                )
