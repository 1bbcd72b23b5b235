"""Follows a batch through a graph, to find the ops that treat each of its samples by itself."""

from __future__ import annotations

import heapq
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import PART, Constant
from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.kinds import CASTS, compares_bits, is_factory, is_heavy, is_pointwise
from lowtide.graph.layers.ports import Enter, Leave, Port
from lowtide.graph.layers.runs import bytes_in_all_layers, copies
from lowtide.graph.ops import Family, info
from lowtide.graph.ops.arguments import reduced_dims, tensor_arguments
from lowtide.graph.sizes import Size, evaluate, same_size
from lowtide.passes.loops.opening import opened
from lowtide.passes.loops.placement import only_reshapes
from lowtide.passes.loops.region import Region
from lowtide.passes.loops.sums import accumulator_type
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling
from lowtide.policy import policy
from lowtide.proposals import Context


@dataclass(frozen=True)
class Seeds:
    """Tensors that have a batch of `extent`, such as the tokens of each tower."""

    extent: Size
    tilings: tuple[tuple[Value, Tiling], ...]


class Batch(Region):
    """The ops that can run on one part of a batch, in loops whose bodies the search has yet to plan.

    It has no *light* op, one that needs no matmul or gradient before it. Those stay where they are, and a loop repeats
    them on its part. So a count of all the labels waits for no loop.

    An earlier loop's wide values are computed again, with all that they need. Around a loss that couples the batch this
    gives gradient caching: one loop stores the embeddings, the loss takes them whole, and a second loop repeats each
    part's forward before its backward.
    """

    symbol = PART
    is_batch = True

    def __init__(self, graph: Graph, seeds: Seeds, *, banned: Collection[Op] = ()) -> None:
        super().__init__(graph, seeds.extent)
        self.seeds = seeds
        self._banned, self._narrow = banned, policy().narrow_in_parts * typical_bytes(graph)
        self.met: dict[Value, Tiling] = {}
        self._pending: list[tuple[int, int, Op, Value]] = []
        self._turn = count()
        self._grow(seeds.tilings)
        self.remove([op for op in self.placements if self.is_light(op)])

    @property
    def samples(self) -> int:
        return evaluate(self.extent, self.graph.sizes)

    def is_wide(self, value: Value) -> bool:
        return self.graph.nbytes(value) > self._narrow

    def is_light(self, op: Op) -> bool:
        return op not in _derived(self.graph)

    def accepts(self, op: Op, placement: Placement) -> bool:
        """The op must stay as it is, on one dimension of each tensor, and a result without the batch must be a sum."""
        is_plain = placement.emit is None and all(tiling.is_plain_for(x) for x, tiling in placement.tilings(op))
        return is_plain and all(how is Combiner.SUM for how in placement.results if isinstance(how, Combiner))

    def ends_loops(self, op: Op) -> bool:
        return False

    def repeats(self, value: Value, reader: Op, *, is_stored: bool, is_repeated: bool) -> bool:
        """Both sides of a comparison are computed again, so that they round alike."""
        if self.graph.producer[value].is_view or compares_bits(reader):
            return True
        return (is_repeated or self.is_wide(value)) and not is_stored

    def repeats_what_is_cheap(self, loop: Collection[Op]) -> bool:
        return True

    def made_inside(self, value: Value, tiling: Tiling | None) -> Placement | None:
        op = self.graph.producer.get(value)
        if op is None or not self.can_move(op) or not (op.is_view or self.is_light(op)):
            return None
        if tiling:
            placement = self.place(op, value, tiling)
            return placement if placement and all(isinstance(how, Tiling) for how in placement.results) else None
        is_plain_view = op.is_view and (op.name != "as_strided" or only_reshapes(self.graph, op))
        is_never_kept = op.checkpointed and self.is_light(op)  # such as a step in making a quantised weight whole
        return Placement.whole(op) if is_plain_view or is_never_kept or self._is_larger_than_its_sources(op) else None

    def _is_larger_than_its_sources(self, op: Op | None) -> bool:
        """Such as a mask, or autocast's copy of a weight. Inside the body, the search need not keep it throughout."""
        if op is None or op.is_ordered or not (is_factory(op) or is_pointwise(op)):
            return False
        if op.target in CASTS and self.graph.base(op.args[0]) not in self.graph.producer:
            return True
        sizes, bases = self.graph.sizes, map(self.graph.base, op.operands)
        large = [value for value in bases if evaluate(value.numel, sizes) >= evaluate(op.result.numel, sizes)]
        return all(self._is_larger_than_its_sources(self.graph.producer.get(value)) for value in large)

    @property
    def tiled_bytes(self) -> int:
        """The bytes of the results that have the batch, in all layers."""
        made = (x for op in self.placements if not op.is_view for x in op.values if x in self.tilings)
        return sum(bytes_in_all_layers(self.graph, value) for value in made)

    @property
    def summed_bytes(self) -> int:
        """The bytes of the accumulators, in all layers."""
        graph = self.graph
        accumulators = {value: value.like(dtype=accumulator_type(graph, value)) for value in self.combiners}
        return sum(graph.nbytes(each) * copies(graph, graph.producer[value]) for value, each in accumulators.items())

    def _grow(self, seeds: Sequence[tuple[Value, Tiling]]) -> None:
        """The earliest op first, so that each knows where its operands have the batch."""
        for value, tiling in seeds:
            self._follow(value, tiling)
        while self._pending:
            *_, op, value = heapq.heappop(self._pending)
            if op in self.placements or op in self._banned:
                continue
            tiling = self.met[value]
            placement = self.place(op, value, tiling)
            if placement is None or self._couples(op, placement):
                self._pass_by(op, value, tiling)
            elif self._is_worth_placing(op, placement):
                self._add(op, placement)

    def _follow(self, value: Value, tiling: Tiling) -> None:
        if value not in self.met:
            self.met[value] = tiling
            maker = self.graph.producer.get(value) if self.is_wide(value) else None
            for op in filter(None, (maker, *self.graph.users[value])):
                if op not in self.placements:
                    heapq.heappush(self._pending, (self.graph.position[op], next(self._turn), op, value))

    def _add(self, op: Op, placement: Placement) -> None:
        self.include(op, placement)
        self.obstacles.pop(op, None)
        for value, how in zip(op.values, placement.results, strict=True):
            if isinstance(how, Tiling):
                self._follow(value, how)
        for value, tiling in zip(tensor_arguments(op), placement.operands, strict=True):
            maker = self.graph.producer.get(value)
            if tiling and maker and self.is_wide(value) and not self.is_light(maker):
                self._follow(value, tiling)

    def _couples(self, op: Op, placement: Placement) -> bool:
        """Whether it reads all of a tensor that has the batch, as the scores of in-batch negatives do."""
        pairs = zip(tensor_arguments(op), placement.operands, strict=True)
        return any(value in self.tilings and self.tilings[value] != tiling for value, tiling in pairs)

    def _is_worth_placing(self, op: Op, placement: Placement) -> bool:
        """A sum of narrow values is left whole."""
        if any(how is not Combiner.SUM for how in placement.results):
            return True
        cut = [value for value, tiling in zip(tensor_arguments(op), placement.operands, strict=True) if tiling]
        known = [value for value in cut if value in self.met]
        return any(map(self.is_wide, known)) or (is_heavy(op) and known == cut)

    def _pass_by(self, op: Op, value: Value, tiling: Tiling) -> None:
        """Guess that the batch keeps its place through an unknown op. A wrong guess costs a saving, never a result."""
        if isinstance(op.target, (Enter, Leave)) and value in op.args:
            self._follow(op.values[op.args.index(value)], tiling)
        if isinstance(op.target, Port):
            return
        self.obstacles.setdefault(op, value)
        if not self.is_wide(value):
            return
        if (
            not isinstance(op.target, Intrinsic)
            and not only_reshapes(self.graph, op)
            and (op.is_random or not info(op).split)
        ):
            for result in op.values if value in op.operands else ():
                if result.rank == value.rank and same_size(result.shape[tiling.dim], value.shape[tiling.dim]):
                    self._follow(result, replace(tiling, shape=result.shape))


def batches_of(graph: Graph, kind: type[Batch] = Batch) -> Iterator[Batch]:
    """One batch for each size that the first matmul's data could be divided by. The likeliest comes first."""
    forward = [op for op in graph.ops if is_heavy(op) and not op.origin.backward]
    tried: list[Size] = []
    for seeds in _likely_seeds(graph, forward[0]) if forward else ():
        if seeds.extent not in tried:
            tried.append(seeds.extent)
            yield _with_other_towers(kind(graph, seeds), forward)


def with_obstacles_opened(batch: Batch, context: Context) -> Batch:
    for _ in range(policy().most_openings):
        blocked = [op for op in batch.obstacles if not is_batch_norm(op) and not batch.is_light(op)]
        graph = opened(batch.graph, blocked, context)
        if graph is batch.graph or not all(x in graph.users for x, _ in batch.seeds.tilings):
            break
        batch = type(batch)(graph, batch.seeds)
    return batch


def is_batch_norm(op: Op) -> bool:
    """In training, as one op or as Inductor writes it."""
    if info(op).family is not Family.BATCH_NORM:
        return op.name == "var_mean" and 0 in reduced_dims(op)
    return op.named.get("training", op.named.get("train", "_no_" not in op.name))


def _with_other_towers(batch: Batch, forward: Sequence[Op]) -> Batch:
    """Add the inputs that have the same batch and meet the first only late, as a passage meets its query."""
    graph = batch.graph
    for _ in range(policy().most_towers - 1):
        apart = [op for op in forward if op not in batch.placements and op not in batch.obstacles]
        start = next((op for op in apart if _derived(graph).isdisjoint(graph.ancestors(op.operands))), None)
        found = (each for each in _likely_seeds(graph, start) if each.extent == batch.extent) if start else iter(())
        if (more := next(found, None)) is None:
            break
        batch = type(batch)(graph, Seeds(batch.extent, batch.seeds.tilings + more.tilings))
    return batch


def _likely_seeds(graph: Graph, first: Op) -> list[Seeds]:
    """The dimensions of what `first` is computed from, by how many of the next matmuls each passes through."""
    earlier = sorted(graph.ancestors(first.operands), key=graph.position.__getitem__)[-policy().ops_before_seed :]
    sources = dict.fromkeys(value for op in (*earlier, first) for value in op.operands if value.dtype)
    stop = graph.position[first] + policy().ops_after_seed
    trial = graph.but(ops=[op for op in graph.ops[:stop] if not op.origin.backward], outputs=(), stacks=())
    scores: dict[Seeds, tuple[int, int]] = {}
    covered: set[tuple[Value, Tiling]] = set()
    for value in sources:
        for dim, size in enumerate(value.shape[:2]):
            seed = value, Tiling(value.shape, (dim,))
            if evaluate(size, graph.sizes) > 1 and seed not in covered:
                batch = Batch(trial, Seeds(size, (seed,)))
                covered.update(batch.met.items())
                passed = [op for op, how in batch.placements.items() if is_heavy(op) and not how.is_sum]
                if first in passed:
                    scores[batch.seeds] = len(passed), evaluate(size, graph.sizes)
    most = max((passed for passed, _ in scores.values()), default=0)
    return [seeds for seeds in sorted(scores, key=scores.__getitem__, reverse=True) if 2 * scores[seeds][0] > most]


@remembered
def _derived(graph: Graph) -> set[Op]:
    """The ops that are not light."""
    found: set[Op] = set()
    for op in graph.ops:
        is_source = is_heavy(op) or (isinstance(op.target, Intrinsic) and not isinstance(op.target, Constant))
        if is_source or any(graph.producer.get(value) in found for value in op.operands):
            found.add(op)
    return found


@remembered
def typical_bytes(graph: Graph) -> int:
    """Of a matmul's result in forward."""
    made = [graph.nbytes(op.result) for op in graph.ops if is_heavy(op) and not op.origin.backward]
    return statistics.median_high(made or [0])
