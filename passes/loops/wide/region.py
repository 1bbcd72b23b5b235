"""Grows a region: all the ops that must run in loops so that some wide tensors never exist whole."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy, is_zeros
from lowtide.graph.ops import info
from lowtide.graph.sizes import evaluate
from lowtide.passes.loops.placement import place, place_into_zeros
from lowtide.passes.loops.region import Placed
from lowtide.passes.loops.tiling import Split, tensor_arguments


class Region(Placed[Split]):
    """The ops to shard, found by following wide values outward from `seeds`.

    A value is wide if it has over `narrow` elements. Smaller ones with over `followed` elements are followed too.
    `obstacles` are the ops that make or read such a value but could not be included.
    """

    def __init__(
        self, graph: Graph, seeds: Sequence[Value], split: Split, narrow: float, followed: float = math.inf
    ) -> None:
        super().__init__(graph)
        self.narrow, self.split, self.followed = narrow, split, followed
        self.obstacles: dict[Op, Value] = {}
        self._met: set[Value] = set()
        for seed in seeds:
            self._grow(seed, split)
            if split.is_ambiguous:
                self._pass_over_what_obstacles_hide()
        self.obstacles = {op: value for op, value in self.obstacles.items() if op not in self.placements}
        self._add_row_wise_links()

    def is_wide(self, value: Value) -> bool:
        return evaluate(value.numel, self.graph.sizes) > self.narrow

    def is_followed(self, value: Value) -> bool:
        return evaluate(value.numel, self.graph.sizes) > min(self.narrow, self.followed)

    @cached_property
    def from_wide(self) -> set[Value]:
        """The values that could be computed again only by way of a wide one."""
        found: set[Value] = set()
        for op in (op for op in self.graph.ops if op in self.placements):
            if any(self.is_wide(value) or value in found for value in op.operands):
                found.update(op.values)
        return found

    def _grow(self, seed: Value, split: Split) -> None:
        pending = deque([(seed, split)])
        while pending:
            value, split = pending.popleft()
            maker = self.graph.producer.get(value)
            if value in self._met or maker is None:
                continue
            self._met.add(value)
            for op in (maker, *self.graph.users[value]):
                if op not in self.placements:
                    if self._include(op, value, split):
                        pending += self._wide_neighbours(op)
                    else:
                        self.obstacles.setdefault(op, value)

    def _pass_over_what_obstacles_hide(self) -> None:
        """Do not grow from wide tensors beyond an obstacle.

        A square one may be transposed, and its shape cannot tell.
        """
        pending = [op for op in self.obstacles if op not in self.placements and op.target is not CUT]
        while pending:
            for value in (*(op := pending.pop()).operands, *op.values):
                if value not in self._met and value in self.graph.producer and self.is_wide(value):
                    self._met.add(value)
                    pending += (self.graph.producer[value], *self.graph.users[value])

    def _include(self, op: Op, value: Value, split: Split) -> bool:
        if not self.can_move(op) or any(self.graph.root(x) in self.graph.written for x in op.values):
            return False
        placement = place(op, index := [*tensor_arguments(op), *op.values].index(value), split)
        if placement is None and info(op).split_into_zeros and is_zeros(self.graph, op.args[0]):
            placement = place_into_zeros(op, index, split)
        if placement is None:
            return False
        self.placements[op] = placement
        self.splits.update(
            {x: how for x, how in zip(op.values, placement.results, strict=True) if isinstance(how, Split)}
        )
        return True

    def _wide_neighbours(self, op: Op) -> Iterator[tuple[Value, Split]]:
        for value, split in (*self.operands(op), *((value, self.splits.get(value)) for value in op.values)):
            if split is not None and split.shape == value.shape and self.is_followed(value):
                yield value, split

    def _add_row_wise_links(self) -> None:
        """Include the cheap ops that lead out of the region and back into it, such as the log of each row's sum."""
        graph, core = self.graph, set(self.placements)
        leads_back = graph.ancestors(value for op in core for value in op.operands)
        links = []
        for op in graph.ops:
            if op in leads_back and op not in core and op not in self.obstacles and not is_heavy(op):
                value = next((value for value in op.operands if value in self.splits), None)
                if value is not None and self._include(op, value, self.splits[value]):
                    links.append(op)
        for op in reversed(links):
            readers = [reader for value in op.values for reader in graph.users[value] if reader in self.placements]
            if not any(x in op.values and self.flows(x, split) for each in readers for x, split in self.operands(each)):
                del self.placements[op]
                for value in op.values:
                    self.splits.pop(value, None)
