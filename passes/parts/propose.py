"""The two ways to nest a model's layers and its batch's parts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import CUT, Loop, OnDemand, cut_of, is_fence
from lowtide.graph.ir import Graph, Intrinsic, Op
from lowtide.graph.kinds import is_heavy
from lowtide.graph.layers.runs import EntangledError, runs_of
from lowtide.graph.ops import Family, info
from lowtide.graph.ops.arguments import reduced_dims
from lowtide.graph.sizes import evaluate
from lowtide.passes.defer_scale import defer_scale, loss_tangent
from lowtide.passes.parts.axes import Axis
from lowtide.passes.parts.batch import Batch, batches_of
from lowtide.passes.parts.draws import with_free_replays
from lowtide.passes.parts.loops import with_loops
from lowtide.passes.parts.phases import by_towers, gain_of, phases_of
from lowtide.passes.regions import Phase
from lowtide.passes.shard.opening import opened
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite


@dataclass(frozen=True)
class _Attempt:
    batch: Batch
    phases: list[Phase]


def model_in_parts(graph: Graph, context: Context) -> Proposal | None:
    """Parts outside, layers inside. `graph` is not folded, and its draws are free. The bodies are yet to be planned."""
    graph = graph.but(ops=[op for op in graph.ops if not is_fence(op)])
    rewrites: list[Rewrite] = []
    is_split = False
    for _ in range(policy().most_towers):  # they may have batches of different sizes
        if (batch := next(batches_of(graph), None)) is None:
            break
        batch = _with_obstacles_opened(batch, context)
        whole, obstacles = batch.bytes_of(Axis), [op for op, x in batch.obstacles.items() if batch.is_wide(x)]
        attempt = _Attempt(batch, phases_of(batch))
        if not is_split:
            _explain(obstacles, batch, context)
        if 1 < len(attempt.phases) <= policy().most_passes and (fused := _with_backward_fused(attempt, context)):
            attempt = fused
            rewrites.append(Rewrite("defer_scale", "each part's backward runs right after its forward"))
        gain = max((gain_of(attempt.batch, phase) for phase in attempt.phases), default=0)
        if len(attempt.phases) > policy().most_passes or gain < policy().loop_worthwhile * whole or not gain:
            break
        samples = _first_samples(attempt.batch, gain)
        towers = [tower for phase in attempt.phases for tower in by_towers(attempt.batch, phase)]
        graph, is_split = with_loops(attempt.batch, towers, samples, context), True
    return Proposal(graph, rewrites) if is_split else None


def layers_in_parts(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Layers outside, parts inside. A layer's input and its gradient stay whole, and one layer's sums are live."""
    if not any(each.rule == "recompute" for each in candidate.rewrites):
        return
    graph = with_free_replays(candidate.graph, context)
    for batch in islice(batches_of(graph, by_layer=True), policy().batches_tried):
        batch = _with_obstacles_opened(batch, context)
        phases = phases_of(batch)
        if not 0 < len(phases) <= policy().most_layer_loops or not (split := _in_layer_loops(batch, phases, context)):
            continue
        # Each loop is code to compile, so a stretch that is below the new peak anyway stays whole.
        reach = policy().clearly_more * _least_working(context.model.estimate(split))
        high = [phase for phase in phases if _peak_during(phase, candidate) > reach]
        if len(high) < len(phases):
            batch.remove(batch.placements.keys() - {op for phase in high for op in phase.ops})
            split = _in_layer_loops(batch, phases := phases_of(batch), context)
        if phases and split:
            detail = f"each layer runs on a part of the {batch.samples:,} samples or tokens at a time"
            yield Proposal(split, [Rewrite("parts", detail, phases[0].stored[0].origin.source)])


def _in_layer_loops(batch: Batch, phases: list[Phase], context: Context) -> Graph | None:
    split = with_loops(batch, phases, -(-batch.samples // policy().first_shards), context)
    try:
        runs_of(split)
    except EntangledError:
        return None
    return split


def _least_working(estimate: Estimate) -> int:
    """With shards so small that they take no memory."""
    kernels = zip(estimate.ops, estimate.live, estimate.scratch, strict=True)
    return max(live - scratch * isinstance(op.target, Loop) for op, live, scratch in kernels)


def _peak_during(phase: Phase, candidate: Candidate) -> int:
    ops, estimate = set(filter(is_heavy, phase.ops)), candidate.estimate
    span = [index for index, op in enumerate(estimate.ops) if op in ops]
    return max(estimate.live[span[0] : span[-1] + 1]) if span else estimate.working


def _with_obstacles_opened(batch: Batch, context: Context) -> Batch:
    for _ in range(policy().most_openings):
        blocked = [op for op in batch.obstacles if not _is_batch_norm(op) and not batch.is_light(op)]
        graph = opened(batch.graph, blocked, context)
        if graph is batch.graph or not all(x in graph.users for x, _ in batch.seeds.axes):
            break
        batch = Batch(graph, batch.seeds, by_layer=batch.by_layer)
    return batch


def _with_backward_fused(attempt: _Attempt, context: Context) -> _Attempt | None:
    """If backward starts from 1, it need not wait for the loss. That saves a loop unless the loss couples the batch."""
    graph = attempt.batch.graph
    tangent, cut = loss_tangent(graph), cut_of(graph)
    deferred = tangent and cut and defer_scale(graph, tangent, set(graph.ops[graph.position[cut] + 1 :]), context)
    if not tangent or not deferred:
        return None
    batch = Batch(deferred, attempt.batch.seeds, banned=set(deferred.users[tangent]))
    phases = phases_of(batch)
    return _Attempt(batch, phases) if 0 < len(phases) < len(attempt.phases) else None


def _first_samples(batch: Batch, gain: int) -> int:
    """The body is planned for a part whose activations outweigh the weights. The search chooses the real size later."""
    graph = batch.graph
    extent, held = evaluate(batch.extent, graph.sizes), sum(map(graph.nbytes, graph.inputs))
    return max(1, min(extent // 4, policy().part_over_inputs * held * extent // gain))


def _is_batch_norm(op: Op) -> bool:
    """In training, as one op or as Inductor writes it."""
    if info(op).family is not Family.BATCH_NORM:
        return op.name == "var_mean" and 0 in reduced_dims(op)
    return op.named.get("training", op.named.get("train", "_no_" not in op.name))


def _explain(obstacles: Iterable[Op], batch: Batch, context: Context) -> None:
    for op in obstacles:
        if op.target is CUT or isinstance(op.target, (Loop, OnDemand)) or batch.is_light(op):
            continue
        if info(op).family is Family.ATTENTION and not op.is_random:
            return  # these are one sequence's tokens, which each layer's loops divide
        if _is_batch_norm(op):
            reason = "batch norm in training couples the samples, so its layers can only be recomputed"
        elif op.is_random:
            reason = f"{op.name} draws random numbers for the whole batch inside one kernel"
        elif isinstance(op.target, Intrinsic) or op.is_ordered:
            reason = f"{op.name} must see the whole batch"
        else:
            reason = f"{op.name} reads across the {evaluate(batch.extent, batch.graph.sizes)} samples or tokens"
        context.refuse("parts", reason, op.origin)
        return
