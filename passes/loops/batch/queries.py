"""Attention on one run of queries at a time, with only those rows of its mask. The whole mask is then never made.

Each run reads all keys and values, and their gradients are summed over the runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from lowtide.graph.attention import mask_name
from lowtide.graph.intrinsics import ROWS
from lowtide.graph.ir import Graph, Op, Value
from lowtide.passes.loops.batch.by_layer import BatchByLayer
from lowtide.passes.loops.batch.region import Batch, Seeds
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.opening import opened
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.target.devices import target_of

_BY_QUERY = ("query", "out", "grad_out", "grad_out_")


def mask_runs(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, estimate = candidate.graph, candidate.estimate
    least = policy().mask_worthwhile * estimate.working
    calls = [op for op in graph.ops if (mask := _mask_of(graph, op)) and graph.nbytes(graph.base(mask)) > least]
    if not calls or not all(map(partial(_can_make_its_notes, graph), calls)):
        return
    query = calls[0].named["query"]
    calls = [op for op in calls if op.named["query"].shape[-2] == query.shape[-2]]
    whole = graph.base(calls[0].named[mask_name(calls[0]) or ""]).describe(graph.sizes)
    groups = {op: [each.but(interpreted=True) for each in _with_own_forward(graph, op)] for op in calls}
    triangles = [op for op in graph.ops if op.name in ("tril", "triu")]  # as comparisons, they can be split
    graph = opened(graph.replacing(groups), triangles, context)
    batch = BatchByLayer(graph, Seeds(query.shape[-2], ()))
    phases = [_placed(batch, ops) for ops in groups.values()]
    # A forward that was repeated only for its notes is not needed any more.
    phases = [phase for phase in phases if any(graph.users[value] or value in graph.returned for value in phase.stored)]
    looped = with_loops(batch, phases, context, rows=-(-batch.samples // policy().first_runs))
    if context.model.estimate(looped).peak < estimate.peak - least:
        detail = f"{whole} is made for one run of queries at a time"
        yield Proposal(looped, [summary("mask_runs", [(detail, op.origin) for op in calls])])


def _mask_of(graph: Graph, op: Op) -> Value | None:
    """Its mask, if that is computed here and has a row for each query."""
    if (name := mask_name(op)) is None or op.named["query"].rank != 4:
        return None
    mask = op.named[name]
    return mask if mask.shape[-2] != 1 and graph.base(mask) in graph.producer else None


def _can_make_its_notes(graph: Graph, op: Op) -> bool:
    """A CUDA kernel's backward needs its forward in the same graph, and a forward needs its backward split too."""
    if target_of(op.result.device).is_cpu:
        return True
    if notes := op.named.get("logsumexp"):
        forward = graph.producer.get(graph.base(notes))
        return forward is not None and mask_name(forward) is not None
    readers = [reader for value in op.values[1:] for reader in graph.users[value]]
    return all(_mask_of(graph, reader) for reader in readers) and set(graph.returned).isdisjoint(op.values[1:])


def _with_own_forward(graph: Graph, op: Op) -> list[Op]:
    """A CUDA kernel pads its notes for backward, so they cannot be cut into runs. A run's backward makes its own."""
    notes = op.named.get("logsumexp")
    forward = notes and graph.producer.get(graph.base(notes))
    if not forward or target_of(op.result.device).is_cpu:
        return [op]
    renamed: dict[Value, Value] = {}
    given = {name: op.named[name] for name in ("query", "key", "value", "attn_bias")}
    again = forward.with_arguments(**given).copied(renamed)
    fresh = {
        name: renamed[graph.base(x)]
        for name, x in op.named.items()
        if isinstance(x, Value) and graph.base(x) in renamed
    }
    runs = {"max_q": ROWS} if "max_q" in op.named else {}
    return [again, op.with_arguments(**fresh | {"out": again.result}, **runs)]


def _placed(batch: Batch, ops: list[Op]) -> Phase:
    for op in ops:
        batch.include(op, _by_queries(op))
    return Phase(ops, [value for value in ops[-1].values if value not in batch.private])


def _by_queries(op: Op) -> Placement:
    """Only a CPU's notes for backward have a row for each query."""
    is_backward, on_cpu = "logsumexp" in op.named, target_of(op.result.device).is_cpu

    def operand(name: str, value: Value) -> Tiling | None:
        if "attn" in name:
            return Tiling(value.shape, (value.rank - 2,))
        return Tiling(value.shape, (2,)) if name in _BY_QUERY or (on_cpu and name == "logsumexp") else None

    def result(value: Value) -> Tiling | Combiner | None:
        if value is op.results[0] or (on_cpu and not is_backward):
            return Tiling(value.shape, (2,))
        return Combiner.SUM if is_backward else None

    operands = tuple(operand(name, value) for name, value in op.named.items() if isinstance(value, Value))
    return Placement(operands, tuple(map(result, op.values)))
