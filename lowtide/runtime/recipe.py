"""What it takes to run a compiled graph again as eager would have, whole or one entry at a time."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from lowtide.compat.aot import Convention
from lowtide.compat.dynamo_graphs import has_transform
from lowtide.runtime.eager import InEager
from lowtide.runtime.slices import Slices


@dataclass(frozen=True)
class Recipe:
    """Results are numbered as in `Returns`.

    `parents` has each result that has a history, with the nearest results on its gradient's way, which come before it.
    `twins` are the results that are the same tensor as an earlier one. `makers` has the nodes of the results that
    nothing writes to. `nodes` has the output that each result is, or is the base of. `copied` are the inputs whose old
    contents forward reads and overwrites, and `devices` those on which it may draw.
    """

    in_eager: InEager
    convention: Convention
    parents: Mapping[int, Sequence[int]]
    twins: Mapping[int, int]
    makers: Mapping[int, fx.Node]
    nodes: Mapping[int, fx.Node]
    copied: Collection[int]
    devices: Collection[torch.device]

    @cached_property
    def trained(self) -> frozenset[int]:
        return frozenset({*self.parents, *self.convention.returns.with_tangent}.difference(self.twins))

    @cached_property
    def slices(self) -> Slices | None:
        """None if the graph can only run whole."""
        module, lifted = self.in_eager.module, len(self.in_eager.lifted)
        written = self.convention.written
        writes_unseen = any(at < lifted for at in written) or not self.trained <= self.nodes.keys()
        if writes_unseen or self.convention.unwraps or has_transform(module):
            return None
        inputs = module.graph.find_nodes(op="placeholder")
        return Slices(module.graph, [inputs[at - lifted] for at in written])

    @cached_property
    def entries(self) -> list[frozenset[int]]:
        """The results that take a tangent, in groups whose autograd graphs are separate in eager."""
        results = frozenset(self.convention.returns.with_tangent)
        if self.slices is None or len(results) == 1:
            return [results]
        groups = self.slices.entries(dict.fromkeys(self.nodes[at] for at in sorted(results)))
        return [frozenset(at for at in results if self.nodes[at] in group) for group in groups]

    @cached_property
    def is_a_list(self) -> bool:
        """Whether it has several entries, which may be summed into one result."""
        if self.slices is None:
            return False
        exits = self.slices.down_to_exits(self.nodes_of(self.trained), ()).exits
        return len(self.entries) > 1 or len(self.slices.entries(exits)) > 1

    def nodes_of(self, results: Collection[int]) -> tuple[fx.Node, ...]:
        return tuple(dict.fromkeys(self.nodes[at] for at in sorted(results)))
