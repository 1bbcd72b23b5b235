"""Backward for the small results of a record, without making the wide tensors.

Autograd builds its usual graph over lazy tensors. That graph is always right, but running it computes them all. So
each small result goes through a `_Fork`, which sends the gradient to a `_Gate` instead, unless somebody watches a
tensor in between. The gate runs after all its forks, and gives their gradients to the sources in one run of the head.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lowtide.compat.autograd import current_backward, graph_is_kept
from lowtide.compat.batching import is_batched
from lowtide.lazy.calls import Call, Source, Watch, differentiated_for, needed_by
from lowtide.lazy.memory import Record, Shortcut
from lowtide.lazy.runs import gradients_of
from lowtide.lazy.sources import without_copies_of_weights


@dataclass(eq=False)
class _Meeting:
    """Where forks leave their tangents for the gate, for each backward. `sources` are numbers, which hold no copy."""

    records: Sequence[Record]
    sources: Sequence[int]
    tangents: dict[int, dict[Call, Tensor]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class _Way:
    """`watches` are those of the tensors that the shortcut goes past. `token` is the gate's output."""

    shortcut: Shortcut
    watches: Sequence[Watch]
    token: Tensor


# By the numbers of the gate's sources. Forks keep a token alive until their backward has run.
_tokens: WeakValueDictionary[tuple[int, ...], Tensor] = WeakValueDictionary()


def forked(lazy: Tensor, plain: Tensor, shortcut: Shortcut | None) -> Tensor:
    """`plain`, which holds the values of `lazy`, with a gradient that takes the shortcut if it can."""
    way = shortcut and _way_through(shortcut)
    return _Fork.apply(lazy, way and way.token, lambda: plain, way)


def is_forked(tensor: Tensor) -> bool:
    """Whether it is a small result, as `forked` gave it."""
    return hasattr(tensor.grad_fn, "way")


def is_watched(shortcut: Shortcut) -> bool:
    """Whether a gradient for the sources is already known to need the wide tensors."""
    sources, watches = _passed_by(shortcut)
    return bool(sources) and any(watch.is_on for watch in watches)


def _passed_by(shortcut: Shortcut) -> tuple[list[Source], list[Watch]]:
    calls = differentiated_for([shortcut.call] if shortcut.call else [])
    watches = [ref.watch for call in calls for ref in call.operands if ref.requires_grad]
    return [call for call in calls if isinstance(call, Source)], watches


def _way_through(shortcut: Shortcut) -> _Way | None:
    sources, watches = _passed_by(shortcut)
    if not sources or any(watch.is_on for watch in watches):
        return None
    token = _tokens.get(key := tuple(source.number for source in sources))
    if token is None:
        token = _tokens[key] = _Gate.apply(_Meeting(shortcut.records, key), *(source.edge for source in sources))
    return _Way(shortcut, watches, token)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: Tensor, token: Tensor | None, plain: Callable[[], Tensor], way: _Way | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.way = way
        return plain()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Any, ...]:
        way, ctx.way = ctx.way, ctx.way if graph_is_kept() else None
        meeting = way and way.shortcut.call and way.token.grad_fn.meeting
        if tangent is None or not meeting or torch.is_grad_enabled() or is_batched(tangent):
            return tangent, None, None, None
        if any(watch.is_on for watch in way.watches):
            return tangent, None, None, None
        meeting.tangents[current_backward()][way.shortcut.call] = tangent
        return None, None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meeting: _Meeting, *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.meeting = meeting
        return edges[0].new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        meeting, ctx.meeting = ctx.meeting, ctx.meeting if graph_is_kept() else None
        arrived = meeting.tangents.pop(current_backward(), None) if meeting else None
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        tangents = {call: _plain(arrived[call]) for call in sorted(arrived, key=lambda call: call.number)}
        with without_copies_of_weights(needed_by(tangents), is_last_run=False):
            gradients = gradients_of(meeting.records, tangents)
        # Autograd adds another gradient into one of these only if that is no view.
        owned = {source.number: each.data for source, each in gradients.items()}
        return None, *map(owned.get, meeting.sources)


def _plain(tensor: Tensor) -> Tensor:
    return getattr(tensor, "plain", tensor).detach()
