"""Proposals that repeat more and more of the forward: pointwise ops and norms first, whole layers last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lowtide.compat.schemas import OpOverload
from lowtide.graph.ir import Graph, Op
from lowtide.graph.kinds import is_heavy
from lowtide.passes.context import Candidate, Context, Proposal
from lowtide.passes.objective import EXCHANGE_RATE
from lowtide.passes.recompute.boundary import with_boundary
from lowtide.passes.recompute.cut import needed_later, ops_to_repeat
from lowtide.passes.recompute.repeat import with_repeats
from lowtide.report.record import Rewrite

# Percents of the peak that one percent of time must save. Each gives one cut.
_RATES = (EXCHANGE_RATE, 0.7, 0.25, 0.08, 0.02)
_WORTHWHILE = 0.02


def recompute(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    if not candidate.estimate.ops:
        return
    estimate, budget = candidate.estimate, context.options.budget
    graph, boundary = with_boundary(candidate.graph, context.model)
    if sum(map(graph.nbytes, needed_later(graph, boundary))) < _WORTHWHILE * estimate.peak:
        return
    times = {op: context.model.costs.seconds_alone(op) for op in graph.ops[:boundary] if _can_repeat(op)}
    earlier: set[Op] = set()
    for rate in _RATES if budget else _RATES[:1]:
        worth = rate * estimate.peak / estimate.seconds  # bytes per second
        prices = {op: int(time * worth) for op, time in times.items()}
        repeated = ops_to_repeat(graph, boundary, prices.get)
        if added := sorted(repeated - earlier, key=graph.position.__getitem__):
            partly = partial(_in_the_first_layers, graph, boundary, earlier, added)
            yield replace(_proposal(graph, boundary, repeated), partly=partly)
        earlier = repeated


def _in_the_first_layers(graph: Graph, boundary: int, earlier: set[Op], added: list[Op], share: float) -> Proposal:
    return _proposal(graph, boundary, earlier.union(added[: math.ceil(share * len(added))]))


def _can_repeat(op: Op) -> bool:
    return isinstance(op.target, OpOverload) and not op.traits.ordered and bool(op.values)


def _proposal(graph: Graph, boundary: int, repeated: set[Op]) -> Proposal:
    heavy = sum(map(is_heavy, repeated))
    largest = max(sorted(repeated, key=graph.position.__getitem__), key=lambda op: graph.nbytes(op.result))
    detail = f"{len(repeated)} ops run again in backward, {heavy or 'none'} of them matmuls, convolutions or attention"
    return Proposal(with_repeats(graph, boundary, repeated), [Rewrite("recompute", detail, largest.origin.source)])
