"""Grows a region: all the ops that must run in loops so that some wide tensors never exist whole."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from lowtide.graph.intrinsics import CUT, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy
from lowtide.graph.sizes import evaluate
from lowtide.passes.shard.placement import place
from lowtide.passes.shard.split import Placement, Split, tensor_arguments


class Region:
    """The ops to shard, found by following wide values outward from `seeds`.

    `placements` says how each op runs in a loop, and `splits` how each of their results is split. A value is wide if it
    has over `narrow` elements. `obstacles` are the ops that make or read a wide value but could not be included.
    """

    def __init__(self, graph: Graph, seeds: Sequence[Value], split: Split, narrow: float) -> None:
        self.graph, self.narrow, self.split = graph, narrow, split
        self.placements: dict[Op, Placement] = {}
        self.splits: dict[Value, Split] = {}
        self.obstacles: dict[Op, Value] = {}
        self._met: set[Value] = set()
        forward = graph.ops[: graph.position[cut]] if graph.written and (cut := cut_of(graph)) else ()
        updated_early = {graph.root(value) for op in forward for value in op.writes}
        self._changing = updated_early | graph.written.difference(graph.inputs)
        for seed in seeds:
            self._grow(seed, split)
            if split.is_ambiguous:
                self._pass_over_what_obstacles_hide()
        self.obstacles = {op: value for op, value in self.obstacles.items() if op not in self.placements}
        self._add_row_wise_links()

    def is_wide(self, value: Value) -> bool:
        return evaluate(value.numel, self.graph.sizes) > self.narrow

    def operands(self, op: Op) -> Iterator[tuple[Value, Split | None]]:
        return zip(tensor_arguments(op), self.placements[op].operands, strict=True)

    def flows(self, value: Value, split: Split | None) -> bool:
        """Whether `value` is made with this `split`, so that a reader in the same loop can take each shard directly."""
        return split is not None and self.splits.get(value) == split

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
        graph = self.graph
        # In a loop the op would run at another time, so it must not touch memory that is overwritten meanwhile.
        if any(graph.root(x) in graph.written for x in op.values) or self._changing & set(map(graph.root, op.operands)):
            return False
        placement = place(op, [*tensor_arguments(op), *op.values].index(value), split)
        if placement is None:
            return False
        self.placements[op] = placement
        self.splits.update(
            {x: how for x, how in zip(op.values, placement.results, strict=True) if isinstance(how, Split)}
        )
        return True

    def _wide_neighbours(self, op: Op) -> Iterator[tuple[Value, Split]]:
        for value, split in (*self.operands(op), *((value, self.splits.get(value)) for value in op.values)):
            if split is not None and split.shape == value.shape and self.is_wide(value):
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
