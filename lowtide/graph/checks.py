"""Checks: the ops that are there to raise, or may raise because they are the user's.

Every check runs before the first write to an input. A graph whose check fails has then changed nothing, and the code
that it came from can run again as written.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from lowtide.compat.schemas import HigherOrderOperator, OpOverload, Traits, traits_of
from lowtide.graph.cached import remembered
from lowtide.graph.domains import are_within
from lowtide.graph.ir import Graph, Intrinsic, Op, leaves

_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")


class Check(Intrinsic):
    traits = Traits(ordered=True)


class Assert(Check):
    """Python's `assert`. It waits for the device, since a failed device assertion cannot be caught."""

    def __call__(self, condition: Tensor, message: str) -> None:
        if not condition:
            raise AssertionError(message)


@dataclass(frozen=True)
class InRange(Check):
    """Raises `error` unless every index is `ignored` or from `start` up to `stop`."""

    error: type[Exception]
    noun: str = "Index"

    def __call__(self, indices: Tensor, start: int, stop: int, ignored: int | None = None) -> None:
        if are_within(indices, start, stop):
            return
        indices = indices.long()
        outside = (indices < start) | (indices >= stop)
        if (wrong := indices[outside if ignored is None else outside & (indices != ignored)]).numel():
            raise self.error(f"{self.noun} {int(wrong[0])} is out of bounds.")


ASSERT = Assert()


@remembered
def is_check(op: Op) -> bool:
    return isinstance(op.target, Check) or _may_raise(op.target, (op.args, op.kwargs))


def _may_raise(target: Any, arguments: Any = ()) -> bool:
    if isinstance(target, HigherOrderOperator):
        return any(map(_may_raise, leaves(arguments)))
    if isinstance(target, fx.GraphModule):
        parts = [part for part in target.modules() if isinstance(part, fx.GraphModule)]
        return any(_may_raise(node.target) for part in parts for node in part.graph.nodes)
    # Collectives keep their order too, but an update need not wait for those of other weights.
    return isinstance(target, OpOverload) and traits_of(target).ordered and target.namespace not in _COLLECTIVES


def writes_an_input(graph: Graph, op: Op) -> bool:
    return any(graph.root(value) not in graph.producer for value in op.writes)
