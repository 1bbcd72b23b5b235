"""Runs one of torch's own optimizers on tensors that are on the host, a piece at a time.

A piece is a few weights, or some rows of a large one, with their gradients and state. While the optimizer itself
updates one piece on the device, the next is coming in and the last is going back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from lowtide.compat.optimizers import step_of, step_on
from lowtide.compat.storages import tensor_on
from lowtide.hosting.cells import Cell, pieces_of, scaled
from lowtide.hosting.homes import new_home
from lowtide.hosting.link import Transfer, coming_in, finish_transfers, going_out
from lowtide.hosting.tensor import Hosted, can_be_hosted, cell_of, to_read, to_write
from lowtide.policy import policy

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD")
_WEIGHT_BY_WEIGHT = (*_ELEMENTWISE, "Adafactor", "Muon")
# With three pieces under way, of four tensors each, the device then holds under half of the weights' bytes.
_FEWEST_PIECES = 32
_ALL = slice(None)


def can_go_in_pieces(optimizer: Optimizer) -> bool:
    return _steps_like(optimizer, _WEIGHT_BY_WEIGHT) and not optimizer.defaults.get("differentiable")


def update_in_pieces(optimizer: Optimizer, *, hosts_state: bool) -> None:
    """With `hosts_state`, new state goes to the host. Each tensor that is there comes in once."""
    shares = list(_shares(optimizer, hosts_state))
    pieces = list(_pieces(shares, _piece_bytes(optimizer)))
    going: list[Transfer] = []
    try:
        for share in pieces[0] if pieces else ():
            share.start()
        for piece, following in zip(pieces, [*pieces[1:], []], strict=False):
            for share in following:
                share.start()
            going, gone = _updated(optimizer, piece), going
            for transfer in gone:
                transfer.wait()
            del gone
    finally:
        finish_transfers({share.weight.device for share in shares})


def _steps_like(optimizer: Optimizer, names: tuple[str, ...]) -> bool:
    return any(step_of(type(optimizer)) is step_of(getattr(optim, name)) for name in names)


def _piece_bytes(optimizer: Optimizer) -> int:
    total = sum(weight.nbytes for group in optimizer.param_groups for weight in group["params"])
    return max(1, min(policy().piece_bytes, total // _FEWEST_PIECES))


def _shares(optimizer: Optimizer, hosts_state: bool) -> Iterator[_Share]:
    nbytes, by_rows = _piece_bytes(optimizer), _steps_like(optimizer, _ELEMENTWISE)
    for group in optimizer.param_groups:
        weights = [each for each in group["params"] if each.grad is not None]
        is_new = by_rows and not all(map(optimizer.state.get, weights))
        keys = _keys_of_state(optimizer, group, weights[0]) if is_new else []
        for weight in weights:
            is_divided = by_rows and weight.ndim and weight.is_contiguous() and weight.grad.is_contiguous()
            runs = list(pieces_of(weight, nbytes)) if is_divided and weight.nbytes > nbytes else [_ALL]
            state = _State(optimizer.state, weight, hosts_state)
            for key in () if state.before else keys:  # now, so that a host without room finds no weight changed
                state.whole(key, weight)
            yield from (_Share(group, weight, state, rows, is_last=rows is runs[-1]) for rows in runs)


def _keys_of_state(optimizer: Optimizer, group: dict[str, Any], like: Tensor) -> list[str]:
    """Those of the tensors that it will keep for each element, found by a step on a tiny weight."""
    weight, state = like.new_zeros(2), dict[str, Any]()
    weight.grad = like.new_zeros(2)
    step_on(optimizer, group, {weight: state})
    return [key for key, entry in state.items() if isinstance(entry, Tensor) and entry.ndim]


def _pieces(shares: list[_Share], nbytes: int) -> Iterator[list[_Share]]:
    piece, size = list[_Share](), 0
    for share in shares:
        if piece and (size + share.nbytes > nbytes or share.group is not piece[0].group):
            yield piece
            piece, size = [], 0
        piece.append(share)
        size += share.nbytes
    yield from [piece] if piece else ()


def _updated(optimizer: Optimizer, piece: list[_Share]) -> list[Transfer]:
    states = dict(share.arrive() for share in piece)
    step_on(optimizer, piece[0].group, states)
    unscales = getattr(optimizer, "grad_scale", None) is not None  # a fused kernel then writes the gradients too
    pairs = zip(piece, states.items(), strict=True)
    return [transfer for share, updated in pairs for transfer in share.leave(*updated, with_gradient=unscales)]


class _State:
    """One weight's. All its shares start from what was there `before`, so each counts the step once."""

    def __init__(self, states: dict[Tensor, Any], weight: Tensor, goes_to_host: bool) -> None:
        self._states, self._weight, self._goes_to_host = states, weight, goes_to_host
        self.before: dict[str, Any] = dict(states.get(weight, {}))
        self.made: dict[str, Tensor] = {}

    def update(self, entries: dict[str, Any]) -> None:
        if entries:
            self._states[self._weight].update(entries)

    def is_elementwise(self, entry: Any) -> bool:
        return isinstance(entry, Tensor) and entry.ndim > 0 and entry.shape == self._weight.shape

    def whole(self, key: str, part: Tensor) -> Tensor:
        """The tensor for all rows, of which the optimizer has just made a part."""
        if key not in self.made:
            like, device = torch.empty_like(self._weight, dtype=part.dtype, device="meta"), self._weight.device
            is_hosted = self._goes_to_host and (isinstance(self._weight, Hosted) or can_be_hosted(self._weight))
            made = Hosted(Cell(new_home(like, device), device)) if is_hosted else torch.empty_like(like, device=device)
            self.made[key] = made
        return self.made[key]


class _Share:
    """Some rows of one weight."""

    def __init__(self, group: dict[str, Any], weight: Tensor, state: _State, rows: slice, *, is_last: bool) -> None:
        self.group, self.weight, self._state, self._rows, self._is_last = group, weight, state, rows, is_last
        self.nbytes = weight.nbytes if rows is _ALL else weight.nbytes // len(weight) * len(range(len(weight))[rows])
        self._coming: list[Callable[[], Any]] = []

    def start(self) -> None:
        state = self._state
        entries = (self._bring(x) if state.is_elementwise(x) else self._number(x) for x in state.before.values())
        self._coming = [self._bring(self.weight), self._bring(self.weight.grad), *entries]

    def arrive(self) -> tuple[Tensor, dict[str, Any]]:
        weight, gradient, *entries = (wait() for wait in self._coming)
        self._coming, weight.grad = [], gradient
        return weight, dict(zip(self._state.before, entries, strict=True))

    def leave(self, weight: Tensor, entries: dict[str, Any], *, with_gradient: bool) -> Iterator[Transfer]:
        state = self._state
        yield from self._store(self.weight, weight)
        yield from self._store(self.weight.grad, weight.grad) if with_gradient else ()
        for key, entry in entries.items():
            if state.is_elementwise(state.before.get(key)):
                yield from self._store(state.before[key], entry)
                entries[key] = state.before[key]
            elif isinstance(entry, Tensor) and entry.ndim > 0 and entry.shape == weight.shape:
                yield from self._store(state.whole(key, entry), entry)
                entries[key] = state.made[key]
        if self._is_last:
            state.update(entries)
            increment_version(self.weight)

    def _number(self, entry: Any) -> Callable[[], Any]:
        """Only the last share changes the entry itself."""
        own = entry.clone() if isinstance(entry, Tensor) and not self._is_last else entry
        return lambda: own

    def _bring(self, tensor: Any) -> Callable[[], Tensor]:
        if not isinstance(tensor, Hosted):
            return lambda: self._part(tensor.detach())
        cell = cell_of(tensor)
        factors = list(cell.factors)
        source = tensor_on(cell.home.untyped_storage(), tensor) if factors else to_read(tensor)
        coming = coming_in(self._part(source), tensor.device)
        return lambda: scaled(coming.wait(), factors)

    def _store(self, whole: Any, part: Any) -> Iterator[Transfer]:
        if isinstance(whole, Hosted):
            yield going_out(self._part(to_write(whole)), part)
        elif (target := self._part(whole.detach())).data_ptr() != part.data_ptr():
            target.copy_(part)

    def _part(self, tensor: Tensor) -> Tensor:
        return tensor if self._rows is _ALL else tensor[self._rows]
