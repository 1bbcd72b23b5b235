"""The sharding pass: pick tensors, grow a region around them, and propose its loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lowtide.graph.intrinsics import CUT, OnDemand, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy, is_low_precision, is_pointwise
from lowtide.graph.sizes import Shape, evaluate
from lowtide.passes.context import Candidate, Context, Proposal
from lowtide.passes.defer_scale import defer_scale, loss_tangent
from lowtide.passes.shard.loops import with_loops
from lowtide.passes.shard.opening import opened
from lowtide.passes.shard.region import Region
from lowtide.passes.shard.split import Split
from lowtide.passes.shard.stages import Stage, stages_of
from lowtide.report.record import Rewrite

aten = torch.ops.aten

# Against the seed, a value this small is stored whole. An MLP's input is at most 3/8 of its hidden layer.
_NARROW = 0.4
# Shares of the peak: what sharding must be able to free, and what is worth a refusal.
_WORTHWHILE, _NOTABLE = 0.03, 0.1
_KINDS_TRIED = 2
_MOST_OPENINGS = 6


def shard(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Around the kinds of tensors that hold the most at the peak."""
    estimate = candidate.estimate
    live = {lifetime.value: lifetime.nbytes for lifetime in estimate.live_at(estimate.peak_index)}
    kinds: Counter[object] = Counter()
    for value, nbytes in live.items():
        if _can_seed(candidate.graph, value):
            kinds[value.numel] += nbytes
    for numel, nbytes in kinds.most_common(_KINDS_TRIED):
        if nbytes >= _WORTHWHILE * estimate.peak:
            kind = [value for value in live if value.numel == numel and _can_seed(candidate.graph, value)]
            yield from _proposals(candidate, kind, context)


def shard_losses(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Around the widest tensors between the last matmuls and the loss, whatever their size."""
    graph = candidate.graph
    zone = [value for value in _loss_zone(graph) if _can_seed(graph, value) and value.rank > 1]
    if zone:
        widest = max(zone, key=lambda value: evaluate(value.numel, graph.sizes))
        yield from _proposals(candidate, [value for value in zone if value.numel == widest.numel], context, forced=True)


def _can_seed(graph: Graph, value: Value) -> bool:
    maker = graph.producer.get(value)
    return (
        maker is not None
        and not hasattr(maker.target, "body")
        and value.dtype is not None
        and value.numel not in (0, 1)
    )


def _loss_zone(graph: Graph) -> list[Value]:
    cut = cut_of(graph)
    outputs = cut.operands if cut else graph.returned
    pending = [value for value in outputs if value.numel == 1 and value.is_floating] or list(outputs)
    zone: dict[Value, None] = {}
    while pending:
        if (value := pending.pop()) not in zone:
            zone[value] = None
            if (op := graph.producer.get(value)) and not is_heavy(op):
                pending += op.operands
    return sorted((x for x in zone if x in graph.producer), key=lambda value: graph.position[graph.producer[value]])


@dataclass(frozen=True)
class _Attempt:
    region: Region

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.region)

    def dissolves(self, value: Value) -> bool:
        return value in self.region.splits and value not in self._stored

    @cached_property
    def _stored(self) -> set[Value]:
        return {value for stage in self.stages for value in stage.stored}


def _proposals(
    candidate: Candidate, kind: Sequence[Value], context: Context, forced: bool = False
) -> Iterator[Proposal]:
    graph, peak = candidate.graph, candidate.estimate.peak
    seed = _unsliced(graph, kind[0])
    # Other axes cost more passes. They pay where a wider accumulator, or the lowest peak, is at stake.
    thorough = not forced and (context.options.budget is not None or any(map(is_low_precision, graph.inputs)))
    first, found = None, False
    for split in _splits(seed.shape):
        attempt = _attempt(graph, split, context)
        first = first or attempt
        kept = sum(graph.nbytes(x) for x in kind if x in attempt.region.graph.producer and not attempt.dissolves(x))
        freed = sum(map(graph.nbytes, kind)) - kept
        if attempt.stages and (freed > 0 if forced else freed >= _WORTHWHILE * peak):
            yield from _variants(attempt, seed, context)
            if found or not (thorough or (kept > freed and not forced)):
                break
            found = True
    if first and (forced or graph.nbytes(seed) >= _NOTABLE * peak):
        _explain_obstacle(first, context)


def _unsliced(graph: Graph, seed: Value) -> Value:
    """A loop over shifted logits runs over the rows from before the shift."""
    value = seed
    while (op := graph.producer.get(value)) and op.operands and not is_heavy(op):
        value = max(op.operands, key=lambda operand: evaluate(operand.numel, graph.sizes))
        if not 1 <= evaluate(value.numel, graph.sizes) / evaluate(seed.numel, graph.sizes) <= 1 / _NARROW:
            break
        if op.target is aten.slice.Tensor and value in graph.producer:
            seed = value
    return seed


def _splits(shape: Shape) -> list[Split]:
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    groups = [dims[:-1], dims[-1:], *(dims[:stop] for stop in reversed(range(1, len(dims) - 1))), *([d] for d in dims)]
    return [Split(shape, group) for group in dict.fromkeys(map(tuple, groups)) if group]


def _attempt(graph: Graph, split: Split, context: Context) -> _Attempt:
    """Grow from every tensor of the split's shape, since equal peaks fall only together."""
    narrow = _NARROW * evaluate(Value("", split.shape).numel, graph.sizes)
    for _ in range(_MOST_OPENINGS):
        seeds = [value for value in graph.producer if value.shape == split.shape and _can_seed(graph, value)]
        region = Region(graph, seeds, split, narrow)
        graph, narrow = opened(graph, region.obstacles, context), _narrower(region)
        if graph is region.graph and narrow == region.narrow:
            break
    return _Attempt(region)


def _narrower(region: Region) -> float:
    """A result that dwarfs what it is built from, as distances dwarf their points, is wide too."""
    sizes = region.graph.sizes
    points = [evaluate(x.numel, sizes) for op in region.placements if _is_outer(op, region) for x in op.operands]
    largest = max((evaluate(value.numel, sizes) for value in region.splits if not region.is_wide(value)), default=0)
    return _NARROW * largest if points and _NARROW * largest > min(points) * 2 else region.narrow


def _is_outer(op: Op, region: Region) -> bool:
    """Whether it makes a wide tensor by broadcasting narrow ones against each other."""
    is_broadcast = is_pointwise(op) and len(op.operands) == 2 and all(value.is_floating for value in op.operands)
    return is_broadcast and region.is_wide(op.result) and not any(map(region.is_wide, op.operands))


def _variants(attempt: _Attempt, seed: Value, context: Context) -> Iterator[Proposal]:
    region = attempt.region
    tangent = loss_tangent(region.graph)
    graph = tangent and defer_scale(region.graph, tangent, region.placements.keys(), context)
    if graph and len((fused := _attempt(graph, region.split, context)).stages) < len(attempt.stages):
        yield _proposal(
            fused, seed, context, [Rewrite("defer_scale", "backward runs in the forward's loop", seed.origin.source)]
        )
        if context.options.budget is None:
            return
    yield _proposal(attempt, seed, context, [])


def _proposal(attempt: _Attempt, seed: Value, context: Context, more: list[Rewrite]) -> Proposal:
    region, count = attempt.region, len(attempt.stages)
    along = " and ".join(map(str, region.split.dims))
    detail = f"{seed.describe(region.graph.sizes)} is made in pieces along dimension {along}"
    rewrite = Rewrite("shard", f"{detail}, in {count} loop{'s' * (count > 1)}", seed.origin.source)
    return Proposal(with_loops(region, attempt.stages, context), [rewrite, *more])


def _explain_obstacle(attempt: _Attempt, context: Context) -> None:
    region, graph = attempt.region, attempt.region.graph
    for op, value in region.obstacles.items():
        tensor = value.describe(graph.sizes)
        if op.target is CUT and value in op.operands:
            context.refuse(
                "shard", f"{tensor} is returned", value.origin, "compute the loss in the same call, and return it"
            )
        elif op.is_random:
            context.refuse("shard", f"{op.name} draws random numbers for all of {tensor} at once", op.origin)
        elif op.target is not CUT and not isinstance(op.target, OnDemand):
            context.refuse("shard", f"{op.name} has no rule for a shard of {tensor}", op.origin)
        else:
            continue
        return
