"""The sharding pass: pick tensors, grow a region around them, and propose its loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from lowtide.graph.intrinsics import PART, Loop, cut_of
from lowtide.graph.ir import Graph, Value
from lowtide.graph.kinds import PRODUCTS, is_heavy, is_low_precision
from lowtide.graph.layers.runs import bytes_in_all_layers
from lowtide.graph.sizes import evaluate, is_symbolic
from lowtide.passes.defer_scale import defer_scale, loss_tangent
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.wide.attempt import Attempt, attempt_at, can_seed, tilings_of, tilings_that_pass, widened
from lowtide.passes.loops.wide.columns import rows_that_fit, with_gradient_by_columns
from lowtide.passes.loops.wide.obstacles import explain_obstacle
from lowtide.passes.loops.wide.short_sums import MOST_SHARDS, short_sums
from lowtide.passes.loops.wide.stacks import with_stacks_apart
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite

aten = torch.ops.aten


def shard(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Shard the tensors that hold the most at the peak. Tensors with equally many elements count as one kind."""
    estimate = candidate.estimate
    live = {lifetime.value: lifetime.nbytes for lifetime in estimate.live_at(estimate.peak_index)}
    kinds: Counter[object] = Counter()
    for value, nbytes in live.items():
        if can_seed(candidate.graph, value) and not _feeds_a_loop(candidate.graph, value):
            kinds[value.numel] += nbytes
    # Each kind in a folded body can be sharded, and must not crowd out the head. Such a graph is quick to search.
    fruitful, most = 0, policy().kinds_tried if candidate.graph.stacks else policy().kinds_proposed
    for numel, nbytes in kinds.most_common(policy().kinds_tried):
        if nbytes >= policy().worthwhile * estimate.working and fruitful < most:
            kind = [value for value in live if value.numel == numel and can_seed(candidate.graph, value)]
            proposals = list(_proposals(candidate, kind, context))
            fruitful += bool(proposals)
            yield from proposals


def shard_losses(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Shard the widest tensors between the last matmuls and the loss, however small. This serves `shard_size`."""
    graph = candidate.graph
    zone = [value for value in _loss_zone(graph) if can_seed(graph, value) and value.rank > 1]
    if zone:
        widest = max(zone, key=lambda value: evaluate(value.numel, graph.sizes))
        yield from _proposals(candidate, [value for value in zone if value.numel == widest.numel], context, forced=True)


def _feeds_a_loop(graph: Graph, value: Value) -> bool:
    """Whether a loop reads `value`. If so it cannot be sharded, because two loops cannot be merged."""
    return any(
        isinstance(op.target, Loop) or (op.is_view and _feeds_a_loop(graph, op.result)) for op in graph.users[value]
    )


def _loss_zone(graph: Graph) -> list[Value]:
    """The values between the last matmuls and the loss, in the graph's order."""
    cut = cut_of(graph)
    stored = [value for op in graph.ops if op.writes for value in op.operands]  # as in `total += loss`
    outputs = cut.operands if cut else [*graph.returned, *stored]
    pending = [value for value in outputs if value.numel == 1 and value.is_floating] or list(outputs)
    zone: dict[Value, None] = {}
    while pending:
        if (value := pending.pop()) not in zone:
            zone[value] = None
            if (op := graph.producer.get(value)) and not is_heavy(op):
                pending += op.operands
    return sorted((x for x in zone if x in graph.producer), key=lambda value: graph.position[graph.producer[value]])


def _proposals(
    candidate: Candidate, kind: Sequence[Value], context: Context, forced: bool = False
) -> Iterator[Proposal]:
    (graph, kind), working = with_stacks_apart(candidate.graph, list(kind)), candidate.estimate.working
    seed = _unsliced(graph, kind[0])
    thorough = not forced
    attempts: list[Attempt] = []
    largest_input = max(map(graph.nbytes, graph.inputs), default=0)
    is_notable = forced or graph.nbytes(seed) > policy().shard_notable * working
    for tiling in tilings_of(seed.shape)[: None if is_notable else 1]:
        attempts.append(attempt_at(graph, tiling, context))
        if sum(not each.stays_whole for each in attempts) > thorough:
            break
    if is_notable and all(each.stays_whole for each in attempts):
        others = dict.fromkeys(tiling for each in attempts[:2] for tiling in tilings_that_pass(each))
        attempts += [attempt_at(graph, tiling, context) for tiling in others]
    attempts.sort(key=lambda each: each.stays_whole)
    for attempt in attempts[: 1 + thorough]:
        freed = sum(bytes_in_all_layers(graph, value) for value in kind if attempt.dissolves(value))
        pays = freed >= policy().worthwhile * working and not attempt.repeats_too_much
        if attempt.phases and (freed > 0 if forced else pays):
            yield from _variants(attempt, seed, working, context)
            if is_notable and attempt is attempts[0] and (wider := widened(attempt, seed, context)):
                yield from _variants(wider, seed, working, context)
    if forced or (is_notable and graph.nbytes(seed) > largest_input):
        explain_obstacle(attempts[0].region, context)


def _unsliced(graph: Graph, seed: Value) -> Value:
    """If `seed` comes from a slice such as `logits[:, :-1]`, the unsliced tensor, whose rows the loop runs over."""
    value = seed
    while (op := graph.producer.get(value)) and op.operands and not is_heavy(op):
        value = max(op.operands, key=lambda operand: evaluate(operand.numel, graph.sizes))
        if not 1 <= evaluate(value.numel, graph.sizes) / evaluate(seed.numel, graph.sizes) <= 1 / policy().narrow:
            break
        if op.target is aten.slice.Tensor and value in graph.producer:
            seed = value
    return seed


def _variants(attempt: Attempt, seed: Value, working: int, context: Context) -> Iterator[Proposal]:
    region = attempt.region
    tangent = loss_tangent(region.graph)
    graph = tangent and defer_scale(region.graph, tangent, region.placements.keys(), context)
    if graph and len((fused := attempt_at(graph, region.tiling, context, region.followed)).phases) < len(
        attempt.phases
    ):
        deferred = Rewrite("defer_scale", "backward runs in the forward's loop", seed.origin.source)
        yield from _accumulators(fused, seed, working, context, [deferred])
    yield from _accumulators(attempt, seed, working, context, [])


def _accumulators(
    attempt: Attempt, seed: Value, working: int, context: Context, more: list[Rewrite]
) -> Iterator[Proposal]:
    """Propose the loops with float32 accumulators. If those take much memory, also propose plans that avoid them."""
    region, count = attempt.region, len(attempt.phases)
    along = " and ".join(map(str, region.tiling.dims))
    # A part's size is chosen later, so it stays a symbol.
    known = {symbol: size for symbol, size in region.graph.sizes.items() if symbol != PART}
    shape = tuple(size.xreplace(known) if is_symbolic(size) else size for size in region.tiling.shape)
    detail = f"{seed.like(shape=shape).describe()} is made in pieces along dimension {along}"
    rewrite = Rewrite("shard", f"{detail}, in {count} loop{'s' * (count > 1)}", seed.origin.source)
    yield Proposal(with_loops(region, attempt.phases, context), [rewrite, *more])
    sums = [op for op, how in region.placements.items() if op.target in PRODUCTS and how.is_sum]
    burden = policy().worthwhile * working
    widened = [op for op in sums if is_low_precision(op.result) and region.graph.nbytes(op.result) > burden]
    if len(widened) == 1:
        (product,), half = widened, rows_that_fit(region, widened[0])
        # Also leave every row to the second loop. With very many shards, that is quicker than reading
        # and writing the float32 sums for each.
        for early in sorted({half, 0}):
            if graph := with_gradient_by_columns(region, product, early, context):
                made = f"{'half of ' * bool(early)}{product.result.describe(graph.sizes)}"
                columns = Rewrite("shard", f"a second loop makes {made} in blocks of rows", product.origin.source)
                yield Proposal(graph, [rewrite, *more, columns])
    options = context.options
    is_allowed = options.short_sums and options.allows("short_sums") and options.shard_size is None
    short = short_sums(region, attempt.phases) if is_allowed else []
    if sum(map(region.graph.nbytes, short)) > burden:
        detail = f"{short[0].describe(region.graph.sizes)} is summed over the shards in its own type"
        rewrites = [rewrite, *more, Rewrite("short_sums", detail, short[0].origin.source)]
        yield Proposal(with_loops(region, attempt.phases, context, short=short, most_shards=MOST_SHARDS), rewrites)
