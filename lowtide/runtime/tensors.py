"""Lists the tensors that are live at a plan's peak."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowtide.cost.estimate import Estimate, Model
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph, Value
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.runtime.reasons import OF_A_SHARD, why_whole

if TYPE_CHECKING:
    from lowtide.search.planner import Plan


@dataclass(frozen=True)
class LiveTensor:
    """`reason` says why the plan does not do without it."""

    nbytes: int
    type: str
    op: str
    module: str
    source: str
    reason: str = ""


def tensors_at_peak(plan: Plan) -> list[LiveTensor]:
    return tensors_at(plan, plan.estimate.peak_index) if plan.estimate.ops else []


def tensors_at(plan: Plan, kernel: int, without: Collection[Value] = ()) -> list[LiveTensor]:
    """The largest first, those inside a loop's body included."""
    estimate, sizes = plan.estimate, plan.sizes
    tensors = _live(plan.graph, estimate, kernel, sizes, without, lambda x: why_whole(plan.graph, x, plan.refusals))
    while isinstance(loop := estimate.ops[kernel].target, Loop):
        rows = loop.rows_in(evaluate(loop.extent, sizes))
        estimate, sizes = Model(plan.executor, sizes).body(loop, rows), {**sizes, **loop.shard_sizes(rows, sizes)}
        tensors += _live(loop.body, estimate, kernel := estimate.peak_index, sizes, (), lambda _: OF_A_SHARD)
    return sorted(tensors, key=lambda tensor: -tensor.nbytes)


def _live(
    graph: Graph, estimate: Estimate, kernel: int, sizes: Sizes, without: Collection[Value], why: Callable[[Value], str]
) -> list[LiveTensor]:
    tensors = []
    for lifetime in (each for each in estimate.live_at(kernel) if each.value not in without):
        value, op = lifetime.value, graph.producer[lifetime.value]
        maker = f"{'loop' if isinstance(op.target, Loop) else op.name}{' in backward' * value.origin.backward}"
        place = value.origin.module, value.origin.source
        tensors.append(LiveTensor(lifetime.nbytes, value.describe(sizes), maker, *place, why(value)))
    return tensors
