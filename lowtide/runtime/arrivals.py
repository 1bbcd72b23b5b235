"""Gives gradients to autograd one by one, while the compiled backward is still running.

Each input has a node, and the nodes form a chain. Each resumes the driver until its own gradient is there. So between
two of them the engine runs that input's hooks, such as DDP's.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.autograd import gradient_hooks_of, has_hooks_on_grad, will_run, without_autocast
from lowtide.compat.collectives import is_distributed
from lowtide.compat.unwrapping import Plain

# A backward that pauses. It yields some gradients by their positions, and returns a list with the others.
Paused = Generator[dict[int, Any], None, Sequence[Any]]


def are_awaited(inputs: Sequence[Tensor], *, is_sharded: bool) -> bool:
    """DDP's hooks are in C++, where they cannot be seen. FSDP2 waits for all of a layer's gradients, between graphs."""
    may_be_reduced = is_distributed() and not is_sharded
    return may_be_reduced or any(gradient_hooks_of(each) or has_hooks_on_grad(each) for each in inputs)


def chained(indices: Sequence[int], inputs: Sequence[Tensor]) -> Tensor | None:
    """The head of a chain for these inputs, whose gradients arrive in this order. Its gradient must be a `baton`."""
    link = None
    for index, tensor in zip(indices[::-1], inputs[::-1], strict=True):
        link = _Link.apply(index, link, tensor)
    return link


class Arrivals:
    def __init__(self, results: Paused | Sequence[Any], parts: Plain) -> None:
        self._parts = parts
        self._driver = results if isinstance(results, Generator) else None
        self._arrived = {} if isinstance(results, Generator) else dict(enumerate(results))

    def take(self, index: int, *, is_last: bool) -> Any:
        """The last to be taken lets backward run to its end, since that may have effects."""
        places = self._parts.places(index)
        while self._driver and (is_last or not all(place in self._arrived for place in places)):
            with without_autocast():
                try:
                    self._arrived |= _emptied(next(self._driver))
                except StopIteration as end:
                    self._driver, self._arrived = None, dict(enumerate(end.value)) | self._arrived
        return self._parts.gradient(index, {place: self._arrived.pop(place) for place in places})


def _emptied(delivery: dict[int, Any]) -> dict[int, Any]:
    """The paused driver must keep no reference. Autograd would copy the gradient, and a hook could not free it."""
    taken = dict(delivery)
    delivery.clear()
    return taken


def baton(arrivals: Arrivals, device: torch.device) -> Tensor:
    """It carries the paused backward from node to node, so a backward that fails leaves nothing behind."""
    carrier = torch.empty(0, dtype=torch.float32, device=device)
    vars(carrier)["arrivals"] = arrivals
    return carrier


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: int, following: Tensor | None, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.index, ctx.has_following = index, following is not None
        # All on one device, so that one thread runs the whole chain.
        return torch.empty(0, dtype=torch.float32, device=(tensor if following is None else following).device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, carrier: Tensor | None) -> tuple[Any, ...]:
        if carrier is None:
            return None, None, None
        goes_on = ctx.has_following and will_run(ctx.next_functions[0][0])
        return None, carrier if goes_on else None, vars(carrier)["arrivals"].take(ctx.index, is_last=not goes_on)
