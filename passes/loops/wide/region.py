"""Grows a region of all the ops that must run in loops so that some wide tensors never exist whole."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import compares_bits, is_heavy
from lowtide.graph.recipes import can_run_again
from lowtide.graph.simplify import simplified
from lowtide.graph.sizes import evaluate
from lowtide.passes.loops.additions import with_direct_additions
from lowtide.passes.loops.overwrite import with_gradients_over_logits
from lowtide.passes.loops.region import Region
from lowtide.passes.loops.tiling import Placement, Tiling


class Wide(Region):
    """The ops to shard, found by following wide values outward from `seeds`.

    A value is wide if it has over `narrow` elements. Smaller ones with over `followed` elements are followed too.
    Between loops, narrow values are stored and wide ones are computed again.
    """

    def __init__(
        self, graph: Graph, seeds: Sequence[Value], tiling: Tiling, narrow: float, followed: float = math.inf
    ) -> None:
        super().__init__(graph, tiling.extent)
        self.narrow, self.tiling, self.followed = narrow, tiling, followed
        self._met: set[Value] = set()
        for seed in seeds:
            self._grow(seed, tiling)
            if tiling.is_ambiguous:
                self._pass_over_what_obstacles_hide()
        self.obstacles = {op: value for op, value in self.obstacles.items() if op not in self.placements}
        self._add_row_wise_links()
        self._add_readers_of_narrow_views()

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

    def accepts(self, op: Op, placement: Placement) -> bool:
        """A shard with an `outer` would have to be copied, and a later loop could not read a private result."""
        is_written = any(self.graph.root(value) in self.graph.written for value in op.values)
        has_outer = any(tiling.outer != 1 for _, tiling in placement.tilings(op))
        return not (is_written or has_outer or None in placement.results)

    def repeats(self, value: Value, reader: Op, *, is_stored: bool, is_repeated: bool) -> bool:
        is_large = self.is_wide(value) or (self.is_followed(value) and value not in self.from_wide)
        return is_large and not is_stored and can_run_again(self.graph.producer[value]) and not compares_bits(reader)

    def tidied(self, computation: Graph, executor: str) -> Graph:
        computation = simplified(computation)
        return with_gradients_over_logits(computation) if executor == "inductor" else computation

    def finished(self, body: Graph, executor: str) -> Graph:
        return with_direct_additions(body)

    def narrow_views_read_outside(self) -> list[Op]:
        """Such as the blank's column in a transducer, which a recurrence reads frame by frame."""
        graph = self.graph
        views = (
            op for op in self.placements if op.is_view and self.is_wide(op.args[0]) and not self.is_wide(op.result)
        )
        return [op for op in views if any(user not in self.placements for user in graph.users[op.result])]

    def _grow(self, seed: Value, tiling: Tiling) -> None:
        pending = deque([(seed, tiling)])
        while pending:
            value, tiling = pending.popleft()
            maker = self.graph.producer.get(value)
            if value in self._met or maker is None:
                continue
            self._met.add(value)
            for op in (maker, *self.graph.users[value]):
                if op not in self.placements:
                    if self._add(op, value, tiling):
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

    def _add(self, op: Op, value: Value, tiling: Tiling) -> bool:
        if placement := self.place(op, value, tiling):
            self.include(op, placement)
        return placement is not None

    def _wide_neighbours(self, op: Op) -> Iterator[tuple[Value, Tiling]]:
        for value, tiling in (*self.operands(op), *((value, self.tilings.get(value)) for value in op.values)):
            if tiling is not None and tiling.shape == value.shape and self.is_followed(value):
                yield value, tiling

    def _add_readers_of_narrow_views(self) -> None:
        """Outside the loops, a reader of a few columns would need all of the wide tensor that they lie in."""
        for op in self.graph.ops:
            for value in op.operands if op not in self.placements and op not in self.obstacles else ():
                is_hidden = value in self.tilings and not self.is_wide(value) and self.is_wide(self.graph.root(value))
                if is_hidden and self._add(op, value, self.tilings[value]):
                    break

    def _add_row_wise_links(self) -> None:
        """Include the cheap ops that lead out of the region and back into it, such as the log of each row's sum."""
        graph, core = self.graph, set(self.placements)
        leads_back = graph.ancestors(value for op in core for value in op.operands)
        links = []
        for op in graph.ops:
            if op in leads_back and op not in core and op not in self.obstacles and not is_heavy(op):
                value = next((value for value in op.operands if value in self.tilings), None)
                if value is not None and self._add(op, value, self.tilings[value]):
                    links.append(op)
        for op in reversed(links):
            readers = [reader for value in op.values for reader in graph.users[value] if reader in self.placements]
            if not any(
                x in op.values and self.flows(x, tiling) for each in readers for x, tiling in self.operands(each)
            ):
                self.remove([op])
