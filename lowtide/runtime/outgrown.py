"""Whether a plan still serves at other sizes than it was made for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lowtide.compat.symbolic import undisturbed
from lowtide.cost.estimate import Model
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.search.planner import Plan

T = TypeVar("T")

# A plan also serves smaller shapes. A larger shape gets a new plan once its working memory has grown by more than all
# three of: a share of itself, a share of the total peak, and a number of bytes.
_OUTGROWN, _NEGLIGIBLE, _NEGLIGIBLE_BYTES = 0.15, 0.02, 256 << 10
_REMEMBERED_SHAPES = 1024


def is_right_for(planned: Plan, sizes: Sizes) -> bool:
    return sizes == planned.sizes or all(evaluate(condition, sizes) for condition in planned.conditions)


def has_outgrown(planned: Plan, sizes: Sizes) -> bool:
    """The unrewritten graph counts too: the plan's memory may stay level while smaller shards come to pay."""
    return sizes != planned.sizes and any(_has_grown(x, planned, sizes) for x in (planned.graph, planned.unrewritten))


def _has_grown(graph: Graph, planned: Plan, sizes: Sizes) -> bool:
    now, then = (Model(planned.executor, each).estimate(graph) for each in (sizes, planned.sizes))
    return now.working - then.working > max(_OUTGROWN * then.working, _NEGLIGIBLE * now.peak, _NEGLIGIBLE_BYTES)


def remembered(table: dict[Any, T], sizes: Sizes, compute: Callable[[], T]) -> T:
    """`compute()`, once for each shape, and out of reach of the caller's modes."""
    if (found := table.get(key := tuple(sizes.values()))) is None:
        if len(table) >= _REMEMBERED_SHAPES:
            table.clear()
        with undisturbed():
            found = table[key] = compute()
    return found
