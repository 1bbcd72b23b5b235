"""Lists the tensors that are live at a plan's peak."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowtide.cost.estimate import Estimate, Model
from lowtide.graph.intrinsics import ROWS, Loop
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes, evaluate

if TYPE_CHECKING:
    from lowtide.search.planner import Plan


@dataclass(frozen=True)
class LiveTensor:
    nbytes: int
    type: str
    op: str
    module: str
    source: str


def tensors_at_peak(plan: Plan) -> list[LiveTensor]:
    return tensors_at(plan, plan.estimate.peak_index) if plan.estimate.ops else []


def tensors_at(plan: Plan, kernel: int) -> list[LiveTensor]:
    """The largest first, those inside a loop's body included."""
    tensors = _live(plan.graph, plan.estimate, kernel, plan.sizes)
    if isinstance(loop := plan.estimate.ops[kernel].target, Loop):
        rows = loop.rows_in(evaluate(loop.extent, plan.sizes))
        body = Model(plan.executor, plan.sizes).body(loop, rows)
        tensors += _live(loop.body, body, body.peak_index, {**plan.sizes, ROWS: rows})
    return sorted(tensors, key=lambda tensor: -tensor.nbytes)


def _live(graph: Graph, estimate: Estimate, kernel: int, sizes: Sizes) -> list[LiveTensor]:
    tensors = []
    for lifetime in estimate.live_at(kernel):
        value, op = lifetime.value, graph.producer[lifetime.value]
        maker = f"{'loop' if isinstance(op.target, Loop) else op.name}{' in backward' * value.origin.backward}"
        tensors.append(
            LiveTensor(lifetime.nbytes, value.describe(sizes), maker, value.origin.module, value.origin.source)
        )
    return tensors
