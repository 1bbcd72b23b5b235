"""Proposals that repeat more and more of the forward: pointwise ops and norms first, whole layers last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lowtide.compat.schemas import OpOverload
from lowtide.cost.estimate import Model
from lowtide.cost.timing import arithmetic_seconds
from lowtide.graph.intrinsics import surroundings_of
from lowtide.graph.ir import Graph, Op
from lowtide.graph.kinds import is_heavy, is_inlinable
from lowtide.graph.layers.runs import bytes_in_all_layers, copies
from lowtide.passes.recompute.anchors import anchors
from lowtide.passes.recompute.boundary import with_boundary
from lowtide.passes.recompute.cut import needed_later, ops_to_repeat
from lowtide.passes.recompute.repeat import with_repeats
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite


def recompute(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    if not candidate.estimate.ops:
        return
    estimate = candidate.estimate
    graph, boundary = with_boundary(candidate.graph, context.model)
    calls = surroundings_of(graph).calls
    peak, worthwhile = estimate.peak / calls, policy().worthwhile * estimate.working / calls  # each call's share
    saved = _saved(graph, boundary, set())
    times, anchored = _seconds_to_repeat(graph, boundary, context.model), anchors(graph, boundary)
    earlier: set[Op] = set()
    for rate in policy().recompute_rates:
        if saved < worthwhile:
            return
        worth = rate * peak / estimate.seconds  # bytes per second
        while True:
            repeated = ops_to_repeat(graph, boundary, {op: int(time * worth) for op, time in times.items()}.get)
            feeding = {graph.producer.get(graph.base(value)) for op in repeated for value in op.operands}
            if not (links := anchored & repeated & feeding):
                break
            times = {op: time for op, time in times.items() if op not in links}
        if saved - (fewer := _saved(graph, boundary, repeated)) > worthwhile / 4:
            added = sorted(repeated - earlier, key=graph.position.__getitem__)
            partly = partial(_in_the_first_layers, graph, boundary, earlier, added)
            yield replace(_proposal(graph, boundary, repeated), partly=partly)
            earlier, saved = repeated, fewer


def _seconds_to_repeat(graph: Graph, boundary: int, model: Model) -> dict[Op, float]:
    """The time to repeat each op. A pointwise op that gets fused into its reader costs only its arithmetic."""
    stored = {graph.base(value) for op in graph.ops if is_heavy(op) for value in op.operands}
    times = {}
    for op in filter(_can_repeat, graph.ops[:boundary]):
        is_fused = model.executor == "inductor" and is_inlinable(op) and op.result not in stored
        times[op] = arithmetic_seconds(op, graph.sizes) if is_fused else model.costs.seconds_alone(op)
    return times


def _saved(graph: Graph, boundary: int, repeated: set[Op]) -> int:
    """The bytes that cross the boundary."""
    read = {*needed_later(graph, boundary), *(graph.base(value) for op in repeated for value in op.operands)}
    return sum(bytes_in_all_layers(graph, x) for x in read if x in graph.producer and graph.producer[x] not in repeated)


def _in_the_first_layers(graph: Graph, boundary: int, earlier: set[Op], added: list[Op], share: float) -> Proposal:
    """Repeat the ops in `earlier`, and only the first `share` of those in `added`."""
    return _proposal(graph, boundary, earlier.union(added[: math.ceil(share * len(added))]))


def _can_repeat(op: Op) -> bool:
    return isinstance(op.target, OpOverload) and not op.traits.ordered and bool(op.values)


def _proposal(graph: Graph, boundary: int, repeated: set[Op]) -> Proposal:
    count, heavy = (sum(copies(graph, op) for op in ops) for ops in (repeated, filter(is_heavy, repeated)))
    largest = max(sorted(repeated, key=graph.position.__getitem__), key=lambda op: graph.nbytes(op.result))
    detail = f"{count} ops run again in backward, {heavy or 'none'} of them matmuls, convolutions or attention"
    rewrite = Rewrite("recompute", _in_layers(graph, boundary, repeated) + detail, largest.origin.source)
    return Proposal(with_repeats(graph, boundary, repeated), [rewrite])


def _in_layers(graph: Graph, boundary: int, repeated: set[Op]) -> str:
    """How many layers that is, going by the matmuls of a folded one. A layer's last matmul need not run again."""
    forward = list(filter(is_heavy, graph.ops[:boundary]))
    body = [op for op in forward if copies(graph, op) > 1]
    if len(graph.stacks) != 1 or not (again := len(repeated.intersection(body))):
        return ""
    layers = sum(copies(graph, op) for op in forward) // len(body)
    count = min(layers, round(sum(copies(graph, op) for op in repeated.intersection(forward)) / again))
    return f"{count} of {layers} layers are recomputed{' in part' * (again < len(body) - 1)}: "
