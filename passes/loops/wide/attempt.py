"""An attempt: one tiling of one shape of tensor, with the region and the loops that follow from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.kinds import is_pointwise
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import Shape, evaluate, product
from lowtide.passes.loops.draws import with_these_freed
from lowtide.passes.loops.online import with_online_sums
from lowtide.passes.loops.opening import opened, with_views_copied
from lowtide.passes.loops.phases import phases_of
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.tiling import Tiling
from lowtide.passes.loops.wide.region import Wide
from lowtide.policy import policy
from lowtide.proposals import Context


@dataclass(frozen=True)
class Attempt:
    region: Wide

    @cached_property
    def phases(self) -> list[Phase]:
        return phases_of(self.region)

    @cached_property
    def stays_whole(self) -> int:
        """The bytes of the wide tensors that would still exist whole, not counting the graph's inputs and results."""
        region, graph = self.region, self.region.graph
        whole = {*map(graph.base, region.obstacles.values()), *filter(region.is_wide, self._stored)}
        gradients = set(map(graph.base, graph.returned))
        return sum(
            graph.nbytes(value) for value in whole - gradients if value in graph.producer and region.is_wide(value)
        )

    @cached_property
    def edge(self) -> set[Value]:
        """The computed tensors that the loops read or write row by row, which therefore exist whole."""
        region, graph = self.region, self.region.graph
        read = [(x, tiling) for phase in self.phases for op in phase.ops for x, tiling in region.operands(op) if tiling]
        cut = [*(x for x, tiling in read if not region.flows(x, tiling)), *self._stored.intersection(region.tilings)]
        return (set(map(graph.base, cut)) & graph.producer.keys()) - set(map(graph.base, graph.returned))

    @property
    def edge_bytes(self) -> int:
        return sum(map(self.region.graph.nbytes, self.edge))

    @property
    def repeats_too_much(self) -> bool:
        return sum(len(phase.ops) for phase in self.phases) > policy().most_runs * len(self.region.placements)

    def dissolves(self, value: Value) -> bool:
        """Whether `value` would no longer exist whole."""
        if value not in self.region.graph.producer:  # it went when its op was replaced by simpler ones
            return True
        return value in self.region.tilings and value not in self._stored

    @cached_property
    def _stored(self) -> set[Value]:
        return {value for phase in self.phases for value in phase.stored}


def tilings_of(shape: Shape) -> list[Tiling]:
    """The tilings to try for a shape. The leading dimensions come first, because they are usually the tokens."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    groups = [*(dims[:stop] for stop in reversed(range(1, len(dims)))), *([dim] for dim in reversed(dims))]
    groups.insert(1, dims[:1] + dims[2:] if len(dims) > 2 else [])  # classes or channels in second place
    return [Tiling(shape, group) for group in dict.fromkeys(map(tuple, groups)) if group]


def can_seed(graph: Graph, value: Value) -> bool:
    maker = graph.producer.get(graph.base(value))
    is_computed = maker is not None and not isinstance(maker.target, Intrinsic)
    return is_computed and value.dtype is not None and value.numel not in (0, 1)


def attempt_at(graph: Graph, tiling: Tiling, context: Context, followed: float = math.inf) -> Attempt:
    """Grow a region for `tiling`, replacing the composite ops that block it with simpler ones.

    It starts from every tensor of this shape. If several layers reach the same peak, sharding one of them saves
    nothing.
    """
    narrow = policy().narrow * evaluate(product(tiling.shape), graph.sizes)
    if tiling.is_ambiguous:
        graph = _unshared(graph, tiling.shape)
    for _ in range(policy().most_openings):
        seeds = [value for value in graph.producer if value.shape == tiling.shape and can_seed(graph, value)]
        region = Wide(graph, seeds, tiling, narrow, followed)
        graph, narrow = opened(graph, region.obstacles, context), _narrower(region)
        if graph is region.graph:
            graph = with_online_sums(region, context)
        if graph is region.graph:
            graph = with_these_freed(graph, region.obstacles, context)
        if graph is region.graph:
            graph = with_views_copied(graph, region.narrow_views_read_outside())
        if graph is region.graph and narrow == region.narrow:
            break
    return Attempt(region)


def widened(attempt: Attempt, seed: Value, context: Context) -> Attempt | None:
    """The region grown through the mid-sized tensors at its edge, if less then exists whole."""
    best, sizes = attempt, attempt.region.graph.sizes
    for _ in range(policy().most_widenings):
        region = best.region
        if not best.edge or best.edge_bytes < policy().edge_worthwhile * seed.nbytes(sizes):
            break
        followed = policy().narrow * max(evaluate(value.numel, sizes) for value in best.edge)
        wider = attempt_at(region.graph, region.tiling, context, followed) if followed < region.followed else best
        is_smaller = wider.edge_bytes <= policy().widened_edge * best.edge_bytes
        if not is_smaller or wider.stays_whole > best.stays_whole or wider.repeats_too_much:
            break
        best = wider
    return None if best is attempt else best


def tilings_that_pass(attempt: Attempt) -> list[Tiling]:
    """The tilings that its first obstacle allows, where that sees the tensor in another shape."""
    region = attempt.region
    for op, value in region.obstacles.items():
        if region.is_wide(value) and value.shape != region.tiling.shape and not op.is_view:
            passing = [tiling for tiling in tilings_of(value.shape) if region.place(op, value, tiling)]
            return passing[: policy().obstacle_splits]
    return []


def _unshared(graph: Graph, shape: Shape) -> Graph:
    """Give each reader its own copy of a mask or a one-hot tensor, since one may need it by rows and one by columns."""
    recipes: dict[Value, list[Op]] = {}
    replacements = {}
    for op in graph.ops:
        wide = [value for value in op.operands if value.shape == shape]
        parts = list(dict.fromkeys(part for value in wide for part in recipes.get(value, ())))
        is_cheap = (is_pointwise(op) or op.name in ("full", "expand")) and len(op.values) == 1
        is_cheap = is_cheap and not any(graph.root(value) in graph.written for value in (*op.operands, *op.values))
        if is_cheap and op.result.shape == shape and all(value in recipes for value in wide):
            recipes[op.result] = [*parts, op]
        elif parts and op.target is not CUT and not op.writes:
            renamed: dict[Value, Value] = {}
            replacements[op] = [*(part.copied(renamed) for part in parts), op.reading(renamed)]
    return without_dead_code(graph.replacing(replacements)) if len(replacements) > 1 else graph


def _narrower(region: Wide) -> float:
    """The limit for narrow values, lowered if the region broadcasts small operands into something much larger.

    With pairwise distances, the seed is the differences. The distances are narrow beside those, but still far larger
    than the points, so they should be sharded too.
    """
    sizes = region.graph.sizes
    outer = [op for op in region.placements if _is_outer(op, region)]
    points = max((evaluate(value.numel, sizes) for op in outer[:1] for value in op.operands), default=0)
    largest = max((evaluate(value.numel, sizes) for value in region.tilings if not region.is_wide(value)), default=0)
    return policy().narrow * largest if 0 < points < policy().narrow * largest else region.narrow


def _is_outer(op: Op, region: Wide) -> bool:
    """Whether it makes a wide tensor by broadcasting narrow ones against each other."""
    is_broadcast = is_pointwise(op) and len(op.operands) == 2 and all(value.is_floating for value in op.operands)
    return is_broadcast and region.is_wide(op.result) and not any(map(region.is_wide, op.operands))
