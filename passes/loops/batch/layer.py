"""Proposes loops over the parts of a batch inside each recomputed layer."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph
from lowtide.graph.kinds import is_heavy
from lowtide.graph.layers.runs import EntangledError, runs_of
from lowtide.passes.loops.batch.by_layer import AroundObstacles, BatchByLayer
from lowtide.passes.loops.batch.region import Batch, batches_of, with_obstacles_opened
from lowtide.passes.loops.batch.worth import worthwhile_phases
from lowtide.passes.loops.draws import with_free_replays
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.region import Phase
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite


def layers_in_parts(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Layers outside, parts inside. A layer's input and its gradient stay whole, and one layer's sums are live."""
    if not any(each.rule == "recompute" for each in candidate.rewrites):
        return
    graph = with_free_replays(candidate.graph, context)
    for batch in _batches(graph, context):
        phases = worthwhile_phases(batch)
        if not 0 < len(phases) <= policy().most_layer_loops or not (looped := _in_layer_loops(batch, phases, context)):
            continue
        detail = f"each layer runs on a part of the {batch.samples:,} samples or tokens at a time"
        rewrites = [Rewrite("parts", detail, phases[0].stored[0].origin.source)]
        yield Proposal(looped, rewrites)
        # Each loop takes time and is code to compile, so also leave whole the stretches that are low anyway.
        reach = policy().clearly_more * _least_working(context.model.estimate(looped))
        high = [phase for phase in phases if _peak_during(phase, candidate) > reach]
        if len(high) < len(phases):
            batch.remove(batch.placements.keys() - {op for phase in high for op in phase.ops})
            phases = worthwhile_phases(batch)
            if phases and (looped := _in_layer_loops(batch, phases, context)):
                yield Proposal(looped, rewrites)


def _batches(graph: Graph, context: Context) -> Iterator[Batch]:
    for batch in islice(batches_of(graph, BatchByLayer), policy().batches_tried):
        yield (batch := with_obstacles_opened(batch, context))
        if any(batch.is_wide(x) and op.name in ("index", "index_select") for op, x in batch.obstacles.items()):
            yield AroundObstacles(batch.graph, batch.seeds)


def _in_layer_loops(batch: Batch, phases: list[Phase], context: Context) -> Graph | None:
    looped = with_loops(batch, phases, context, rows=-(-batch.samples // policy().first_shards))
    try:
        runs_of(looped)
    except EntangledError:
        return None
    return looped


def _least_working(estimate: Estimate) -> int:
    """With shards so small that they take no memory."""
    kernels = zip(estimate.ops, estimate.live, estimate.scratch, strict=True)
    return max(live - scratch * isinstance(op.target, Loop) for op, live, scratch in kernels)


def _peak_during(phase: Phase, candidate: Candidate) -> int:
    ops, estimate = set(filter(is_heavy, phase.ops)), candidate.estimate
    span = [index for index, op in enumerate(estimate.ops) if op in ops]
    return max(estimate.live[span[0] : span[-1] + 1]) if span else estimate.working
