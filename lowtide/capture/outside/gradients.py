"""The gradient's way past the wide tensors.

Autograd builds its usual graph over recorded tensors. That graph is always right, but running it computes them all. So
each small result goes through a `_Fork`, which sends the gradient to a `_Gate` instead, unless somebody watches a
tensor in between. The gate runs after all its forks, and gives their gradients to the head's operands in one loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lowtide.capture.outside.calls import Call, Watch, differentiated_for
from lowtide.capture.outside.memory import Record, run_head
from lowtide.compat.autograd import current_backward, graph_is_kept
from lowtide.compat.batching import is_batched


@dataclass(eq=False)
class _Meeting:
    """Where forks leave their tangents for the gate, for each backward. `token` is the gate's output."""

    records: Sequence[Record]
    operands: Sequence[Call]
    tangents: dict[int, dict[Call, Tensor]] = field(default_factory=lambda: defaultdict(dict))


# By the numbers of the gate's operands. Forks keep a token alive until their backward has run.
_tokens: WeakValueDictionary[tuple[int, ...], Tensor] = WeakValueDictionary()


def forked(result: Tensor, call: Call, records: Sequence[Record], make: Callable[[], Tensor]) -> Tensor:
    """`make()` is the recorded tensor of `call`, which copies `result`."""
    operands, watches = [each for each in differentiated_for([call]) if each.op is None], watches_before(call)
    if not operands or any(watch.is_on for watch in watches):
        return result
    token = _tokens.get(key := tuple(each.number for each in operands))
    if token is None:
        token = _tokens[key] = _Gate.apply(_Meeting(records, operands), *(each.copy for each in operands))
    return _Fork.apply(result, token, make, _Way(call, watches, token))


def watches_before(call: Call) -> list[Watch]:
    """Those of the tensors that the gradient of `call`'s result would go past."""
    return [ref.watch for each in differentiated_for([call]) for ref in each.operands if ref.requires_grad]


@dataclass(frozen=True)
class _Way:
    call: Call
    watches: Sequence[Watch]
    token: Tensor


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, token: Tensor, make: Callable[[], Tensor], way: _Way) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.way = way
        return make()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Any, ...]:
        way, ctx.way = ctx.way, ctx.way if graph_is_kept() else None
        meeting = way and way.token.grad_fn.meeting
        if tangent is None or not meeting or torch.is_grad_enabled() or is_batched(tangent):
            return tangent, None, None, None
        if any(watch.is_on for watch in way.watches):
            return tangent, None, None, None
        meeting.tangents[current_backward()][way.call] = tangent
        return None, None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meeting: _Meeting, *operands: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.meeting = meeting
        return operands[0].new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        meeting, ctx.meeting = ctx.meeting, ctx.meeting if graph_is_kept() else None
        arrived = meeting.tangents.pop(current_backward(), None) if meeting else None
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        tangents = {call: _plain(arrived[call]) for call in sorted(arrived, key=lambda call: call.number)}
        gradients = run_head(meeting.records, tangents)
        return None, *map(gradients.get, meeting.operands)


def _plain(tensor: Tensor) -> Tensor:
    return getattr(tensor, "plain", tensor).detach()
