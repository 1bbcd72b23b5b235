"""Follows a batch through a graph, to find the ops that treat each of its samples by itself."""

from __future__ import annotations

import heapq
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from lowtide.graph.cached import cached_property, remembered
from lowtide.graph.intrinsics import CUT, FENCE, Constant, Loop, Turn
from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.kinds import is_heavy, is_low_precision
from lowtide.graph.layers.ports import Enter, Leave, Port
from lowtide.graph.layers.runs import bytes_in_all_layers
from lowtide.graph.ops import Family, info
from lowtide.graph.ops.arguments import reduced_dims, tensor_arguments
from lowtide.graph.sizes import Size, evaluate, same_size
from lowtide.passes.loops.batch.axes import Axis, Placement, Unsplit, is_reshape, place
from lowtide.passes.loops.opening import opened
from lowtide.passes.loops.region import Placed
from lowtide.policy import policy
from lowtide.proposals import Context


@dataclass(frozen=True)
class Seeds:
    """Tensors that have a batch of `extent`, such as the tokens of each tower."""

    extent: Size
    axes: tuple[tuple[Value, Axis], ...]


class Batch(Placed[Axis | Unsplit]):
    """The ops that can run on one part of a batch. `obstacles` are those that meet it and cannot.

    It has no *light* op, one that needs no matmul or gradient before it. Those stay where they are, and a loop repeats
    them on its part. So a count of all the labels waits for no loop.

    With `by_layer`, no loop spans two layers, two recomputed stretches, or both forward and backward.
    """

    def __init__(self, graph: Graph, seeds: Seeds, *, banned: Collection[Op] = (), by_layer: bool = False) -> None:
        super().__init__(graph)
        self.seeds, self.extent, self.by_layer = seeds, seeds.extent, by_layer
        self.obstacles: dict[Op, Value] = {}
        self._banned, self._narrow = banned, policy().narrow_in_parts * _typical_bytes(graph)
        self.met: dict[Value, Axis] = {}
        self._pending: list[tuple[int, int, Op, Value]] = []
        self._turn = count()
        self._grow(seeds.axes)
        self.remove([op for op in self.placements if self.is_light(op)])

    @property
    def samples(self) -> int:
        return evaluate(self.extent, self.graph.sizes)

    def is_wide(self, value: Value) -> bool:
        return self.graph.nbytes(value) > self._narrow

    def is_light(self, op: Op) -> bool:
        return op not in _derived(self.graph)

    def flows(self, value: Value, split: Axis | Unsplit | None) -> bool:
        return super().flows(value, split) or (split is None and self.splits.get(value) is Unsplit.PRIVATE)

    def ends_loops(self, op: Op) -> bool:
        is_edge = op.target is CUT or isinstance(op.target, (Enter, Leave, Loop, Turn))
        return self.by_layer and (is_edge or op in self._narrow_fences)

    @cached_property
    def _narrow_fences(self) -> set[Op]:
        """The fences before recomputed stretches that little more than a layer's gradient crosses."""
        graph, found = self.graph, set()
        last_read = {graph.base(x): graph.position[op] for op in graph.ops if not op.is_view for x in op.operands}
        made: list[Value] = []
        for index, op in enumerate(graph.ops):
            if op.target is CUT or isinstance(op.target, (Enter, Leave, Turn)):
                made = []
            elif op.target is FENCE:
                made = [value for value in made if last_read.get(value, 0) > index]
                if sum(map(graph.nbytes, made)) <= policy().narrow_fence * _typical_bytes(graph):
                    found.add(op)
            elif not op.is_view:
                made += (value for value in op.values if isinstance(self.splits.get(value), Axis))
        return found

    def remove(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if self.placements.pop(op, None):
                for value in op.values:
                    del self.splits[value]

    @property
    def tiled_bytes(self) -> int:
        """The bytes of the results that have the batch, in all layers."""
        made = (x for op in self.placements if not op.is_view for x in op.values if isinstance(self.splits[x], Axis))
        return sum(bytes_in_all_layers(self.graph, value) for value in made)

    @property
    def summed_bytes(self) -> int:
        """The bytes of the accumulators, in all layers."""
        summed = (value for value, how in self.splits.items() if how is Unsplit.SUMMED)
        return sum((1 + is_low_precision(value)) * bytes_in_all_layers(self.graph, value) for value in summed)

    def _grow(self, seeds: Sequence[tuple[Value, Axis]]) -> None:
        """The earliest op first, so that each knows where its operands have the batch."""
        for value, axis in seeds:
            self._follow(value, axis)
        while self._pending:
            *_, op, value = heapq.heappop(self._pending)
            if op in self.placements or op in self._banned:
                continue
            axis = self.met[value]
            placement = place(self.graph, op, value, axis, self.extent) if self.can_move(op) else None
            if placement is None or self._couples(op, placement):
                self._pass_by(op, value, axis)
            elif self._is_worth_placing(op, placement):
                self._include(op, placement)

    def _follow(self, value: Value, axis: Axis) -> None:
        if value not in self.met:
            self.met[value] = axis
            maker = self.graph.producer.get(value) if self.is_wide(value) else None
            for op in filter(None, (maker, *self.graph.users[value])):
                if op not in self.placements:
                    heapq.heappush(self._pending, (self.graph.position[op], next(self._turn), op, value))

    def _include(self, op: Op, placement: Placement) -> None:
        self.placements[op] = placement
        self.obstacles.pop(op, None)
        self.splits.update(zip(op.values, placement.results, strict=True))
        for value, how in zip(op.values, placement.results, strict=True):
            if isinstance(how, Axis):
                self._follow(value, how)
        for value, axis in zip(tensor_arguments(op), placement.operands, strict=True):
            maker = self.graph.producer.get(value)
            if axis and maker and self.is_wide(value) and not self.is_light(maker):
                self._follow(value, axis)

    def _couples(self, op: Op, placement: Placement) -> bool:
        """Whether it reads all of a tensor that has the batch, as the scores of in-batch negatives do."""
        pairs = zip(tensor_arguments(op), placement.operands, strict=True)
        return any(isinstance(self.splits.get(value), Axis) and self.splits[value] != axis for value, axis in pairs)

    def _is_worth_placing(self, op: Op, placement: Placement) -> bool:
        """A sum of narrow values is left whole, and so is one that a single layer's loop would only make larger."""
        summed = [x for x, how in zip(op.values, placement.results, strict=True) if how is Unsplit.SUMMED]
        if len(summed) < len(op.values):
            return True
        cut = [value for value, axis in zip(tensor_arguments(op), placement.operands, strict=True) if axis]
        if self.by_layer and sum(map(self.graph.nbytes, summed)) > sum(map(self.graph.nbytes, cut)):
            return False
        known = [value for value in cut if value in self.met]
        return any(map(self.is_wide, known)) or (is_heavy(op) and known == cut)

    def _pass_by(self, op: Op, value: Value, axis: Axis) -> None:
        """Guess that the batch keeps its place through an unknown op. A wrong guess costs a saving, never a result."""
        if isinstance(op.target, (Enter, Leave)) and value in op.args:
            self._follow(op.values[op.args.index(value)], axis)
        if isinstance(op.target, Port):
            return
        self.obstacles.setdefault(op, value)
        if not self.is_wide(value):
            return
        if (
            not isinstance(op.target, Intrinsic)
            and not is_reshape(self.graph, op)
            and (op.is_random or not info(op).split)
        ):
            for result in op.values if value in op.operands else ():
                if result.rank == value.rank and same_size(result.shape[axis.dim], value.shape[axis.dim]):
                    self._follow(result, axis)


def batches_of(graph: Graph, *, by_layer: bool = False) -> Iterator[Batch]:
    """One batch for each size that the first matmul's data could be divided by. The likeliest comes first."""
    forward = [op for op in graph.ops if is_heavy(op) and not op.origin.backward]
    tried: list[Size] = []
    for seeds in _likely_seeds(graph, forward[0]) if forward else ():
        if seeds.extent not in tried:
            tried.append(seeds.extent)
            yield _with_other_towers(Batch(graph, seeds, by_layer=by_layer), forward)


def with_obstacles_opened(batch: Batch, context: Context) -> Batch:
    for _ in range(policy().most_openings):
        blocked = [op for op in batch.obstacles if not is_batch_norm(op) and not batch.is_light(op)]
        graph = opened(batch.graph, blocked, context)
        if graph is batch.graph or not all(x in graph.users for x, _ in batch.seeds.axes):
            break
        batch = Batch(graph, batch.seeds, by_layer=batch.by_layer)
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
        batch = Batch(graph, Seeds(batch.extent, batch.seeds.axes + more.axes), by_layer=batch.by_layer)
    return batch


def _likely_seeds(graph: Graph, first: Op) -> list[Seeds]:
    """The dimensions of what `first` is computed from, by how many of the next matmuls each passes through."""
    earlier = sorted(graph.ancestors(first.operands), key=graph.position.__getitem__)[-policy().ops_before_seed :]
    sources = dict.fromkeys(value for op in (*earlier, first) for value in op.operands if value.dtype)
    stop = graph.position[first] + policy().ops_after_seed
    trial = graph.but(ops=[op for op in graph.ops[:stop] if not op.origin.backward], outputs=(), stacks=())
    scores: dict[Seeds, tuple[int, int]] = {}
    covered: set[tuple[Value, Axis]] = set()
    for value in sources:
        for dim, size in enumerate(value.shape[:2]):
            if evaluate(size, graph.sizes) > 1 and (value, Axis(dim)) not in covered:
                batch = Batch(trial, Seeds(size, ((value, Axis(dim)),)))
                covered.update(batch.met.items())
                passed = [
                    op for op, how in batch.placements.items() if is_heavy(op) and Unsplit.SUMMED not in how.results
                ]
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
def _typical_bytes(graph: Graph) -> int:
    made = [graph.nbytes(op.result) for op in graph.ops if is_heavy(op) and not op.origin.backward]
    return statistics.median_high(made or [0])
