"""Proposes loops that run the whole model on one part of the batch at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lowtide.graph.intrinsics import CUT, Loop, OnDemand, cut_of, is_fence
from lowtide.graph.ir import Graph, Intrinsic, Op
from lowtide.graph.ops import Family, info
from lowtide.graph.sizes import evaluate
from lowtide.passes.defer_scale import defer_scale, loss_tangent
from lowtide.passes.loops.batch.region import Batch, batches_of, is_batch_norm, with_obstacles_opened
from lowtide.passes.loops.batch.worth import by_towers, gain_of, worthwhile_phases
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.region import Phase
from lowtide.policy import policy
from lowtide.proposals import Context, Proposal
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
        batch = with_obstacles_opened(batch, context)
        whole, obstacles = batch.tiled_bytes, [op for op, x in batch.obstacles.items() if batch.is_wide(x)]
        attempt = _Attempt(batch, worthwhile_phases(batch))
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
        graph, is_split = with_loops(attempt.batch, towers, context, rows=samples), True
    return Proposal(graph, rewrites) if is_split else None


def _with_backward_fused(attempt: _Attempt, context: Context) -> _Attempt | None:
    """If backward starts from 1, it need not wait for the loss. That saves a loop unless the loss couples the batch."""
    graph = attempt.batch.graph
    tangent, cut = loss_tangent(graph), cut_of(graph)
    deferred = tangent and cut and defer_scale(graph, tangent, set(graph.ops[graph.position[cut] + 1 :]), context)
    if not tangent or not deferred:
        return None
    batch = Batch(deferred, attempt.batch.seeds, banned=set(deferred.users[tangent]))
    phases = worthwhile_phases(batch)
    return _Attempt(batch, phases) if 0 < len(phases) < len(attempt.phases) else None


def _first_samples(batch: Batch, gain: int) -> int:
    """The body is planned for a part whose activations outweigh the weights. The search chooses the real size later."""
    graph = batch.graph
    extent, held = evaluate(batch.extent, graph.sizes), sum(map(graph.nbytes, graph.inputs))
    return max(1, min(extent // 4, policy().part_over_inputs * held * extent // gain))


def _explain(obstacles: Iterable[Op], batch: Batch, context: Context) -> None:
    for op in obstacles:
        if op.target is CUT or isinstance(op.target, (Loop, OnDemand)) or batch.is_light(op):
            continue
        if info(op).family is Family.ATTENTION and not op.is_random:
            return  # these are one sequence's tokens, which each layer's loops divide
        if is_batch_norm(op):
            reason = "batch norm in training couples the samples, so its layers can only be recomputed"
        elif op.is_random:
            reason = f"{op.name} draws random numbers for the whole batch inside one kernel"
        elif isinstance(op.target, Intrinsic) or op.is_ordered:
            reason = f"{op.name} must see the whole batch"
        else:
            reason = f"{op.name} reads across the {evaluate(batch.extent, batch.graph.sizes)} samples or tokens"
        context.refuse("parts", reason, op.origin)
        return
