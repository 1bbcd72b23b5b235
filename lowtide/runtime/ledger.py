"""One budget for a whole step: each graph gets what is free, less what the graphs after it needed in the last step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import is_in_backward
from lowtide.compat.dataless import has_data
from lowtide.compat.fsdp import Sharded
from lowtide.graph.sizes import Sizes
from lowtide.policy import policy
from lowtide.runtime.fitting import Fitting, Room
from lowtide.runtime.held import Held, usable_bytes
from lowtide.runtime.job import Job
from lowtide.runtime.runner import Runner
from lowtide.runtime.shares import Demand, common_share
from lowtide.runtime.storages import StorageRef, storages_in


@dataclass
class _Entry:
    """One run. `trained` are the bytes of its weights' gradients. A run during backward has `left` its results."""

    fitting: Fitting
    sizes: Sizes
    trained: dict[StorageRef, int]
    gap: int
    left: int = 0
    runner: Runner | None = None


class Ledger:
    """`budget` is the lowest of its graphs'. `is_settled` says that the next such step is planned as this one is."""

    def __init__(self, earlier: Ledger | None) -> None:
        self.held: Held = Held(earlier.held if earlier else None)
        self.budget: int | None = None
        self.is_settled = True
        self._forecast: list[_Entry] = earlier._entries if earlier else []
        self._entries: list[_Entry] = []
        self._expected: int | None = None  # the passing bytes, as the last graph left them
        self._reserved: int | None = None

    def begins_with(self, site: object) -> bool:
        return bool(self._entries) and self._entries[0].fitting.site is site

    def runner_for(self, fitting: Fitting, sizes: Sizes, args: Sequence[Any]) -> Runner:
        self.held.note(args)
        if fitting.sharded and self._reserved is None:
            self._reserved = self._reserve_for(fitting.sharded, fitting.device)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        device, is_real = fitting.device, all(map(has_data, tensors))
        if device.type == "cpu":
            self.held.note_saved_for(tensors)
        in_use, budget = self.held.on(device, has_data=is_real), fitting.budget
        if not isinstance(budget, int):
            budget = usable_bytes(device, in_use.total, has_data=is_real)
        self.budget = min(budget, self.budget or budget)
        own = in_use.total - self._beside_inputs(device, tensors, has_data=is_real)
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        trained = storages_in(weights) if fitting.has_backward and not fitting.sharded.share else {}
        gap = 0 if self._expected is None else max(0, in_use.passing - self._expected)
        entry = _Entry(fitting, sizes, trained, gap)
        done = sum(each.fitting.site is fitting.site for each in self._entries) % fitting.calls
        earlier = (each.runner for each in self._entries[::-1] if each.fitting is fitting and each.sizes == sizes)
        runner = next(earlier, None) if done else None  # it was chosen for all the layers
        if runner is None:
            waiting = fitting.calls - done - 1
            to_come = Job.of(weights).to_come if fitting.has_backward else 0
            free, aim = self._limits(entry, budget - in_use.total - (self._reserved or 0) - to_come, waiting)
            adds = bool(trained) and not any(map(self.held.lacks_gradient, trained))
            room = Room(budget, own + free, own + aim, adds, self._is_on_course(entry), waiting)
            runner = fitting.runner(sizes, args, room)
        entry.runner = runner
        entry.left = fitting.results_bytes(sizes) if is_in_backward() else 0
        self._entries.append(entry)
        self._expected = in_use.passing + int(fitting.need(runner, sizes).saved)
        return runner

    def _beside_inputs(self, device: torch.device, inputs: Sequence[Tensor], *, has_data: bool) -> int:
        """The bytes that other things take. A graph on several cards must fit on the one where they take the most."""
        cards = {device, *(each.device for each in inputs if each.device.type == device.type)}
        own = {card: sum(storages_in(each for each in inputs if each.device == card).values()) for card in cards}
        return max(self.held.on(card, has_data=has_data).total - own[card] for card in cards)

    def _reserve_for(self, sharded: Sharded, device: torch.device) -> int:
        """The bytes that FSDP2 will take during backward: its buffers, and this rank's part of the gradients."""
        self.held.note(shards := sharded.shards())
        local = [each for each in shards if each.device == device]  # `CPUOffloadPolicy` keeps them on the host
        lacking = storages_in(each for each in local if each.requires_grad and each.grad is None)
        return sharded.buffer_bytes + sum(lacking.values())

    def _is_on_course(self, entry: _Entry) -> bool:
        sites = [[each.fitting.site for each in entries] for entries in ([*self._entries, entry], self._forecast)]
        return sites[0] == sites[1][: len(sites[0])]

    def _limits(self, entry: _Entry, free: int, waiting: int) -> tuple[int, int]:
        """The working bytes that the graph may have, and those that it should keep to for the later graphs' sake.

        Both include what its next `waiting` calls will save.
        """
        if not self._is_on_course(entry):
            is_alone = not self._entries and entry.fitting.may_be_last
            self.is_settled = is_alone
            is_last = is_alone or not entry.fitting.has_backward
            return free, free if is_last else int(free * policy().unforeseen_share)
        ahead = self._forecast[len(self._entries) :]
        if len(ahead) == 1:
            return free, free
        growth = max(1, entry.fitting.extent(entry.sizes) / ahead[0].fitting.extent(ahead[0].sizes))
        demands = self._demands(ahead, growth)
        share, first = common_share(demands, free), demands[0]
        free -= int(first.later)
        return free, free if share == 1 else min(free, int((1 + waiting) * share * first.most.working))

    def _demands(self, ahead: Sequence[_Entry], growth: float) -> list[Demand]:
        demands, later, left = [], dict[StorageRef, int](), 0
        for entry in reversed(ahead):
            most, least = entry.fitting.extremes(entry.sizes)
            gap = 0 if entry is ahead[0] else entry.gap * growth  # the first one's is in use by now
            demands.append(Demand(most.times(growth), least and least.times(growth), gap, left + sum(later.values())))
            later |= {weight: nbytes for weight, nbytes in entry.trained.items() if self.held.lacks_gradient(weight)}
            left += entry.left
        return demands[::-1]
