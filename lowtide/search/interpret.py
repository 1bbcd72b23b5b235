"""Leaving to ATen the segments that are not worth compiling: each takes seconds to build, and saves microseconds."""

from __future__ import annotations

from lowtide.cost.estimate import Estimate, Model
from lowtide.graph.ir import Graph
from lowtide.graph.kinds import is_heavy
from lowtide.graph.layers.runs import copies
from lowtide.policy import policy
from lowtide.target.segments import Segment, needs_compiling, segmented


def with_small_segments_interpreted(graph: Graph, estimate: Estimate, model: Model) -> Graph:
    segments = [part for part in segmented(graph) if isinstance(part, Segment)]
    segments = [part for part in segments if not any(map(needs_compiling, part.ops))]
    cost = {
        part: sum(model.costs.seconds_alone(op) * copies(graph, op) for op in part.ops if not is_heavy(op))
        for part in segments
    }
    chosen, allowance = [], policy().interpreted_time * estimate.seconds
    for segment in sorted(segments, key=cost.__getitem__):
        if (allowance := allowance - cost[segment]) >= 0:
            chosen.append(segment)
    for _ in range(policy().interpreted_tries):
        marked = {op: op.but(interpreted=True) for part in chosen for op in part.ops if not op.is_view}
        trial = graph.replacing({op: [new] for op, new in marked.items()})
        after = model.estimate(trial)
        most = (1 + policy().interpreted_memory) * estimate.working
        too_high = {op for op, live in zip(after.ops, after.live, strict=True) if live > most}
        if not too_high:
            return trial
        chosen = [part for part in chosen if not any(marked.get(op) in too_high for op in part.ops)]
    return graph
