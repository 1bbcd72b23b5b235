"""When the search folds equal layers into one body. docs/architecture.md explains the scheme."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph, Stack
from lowtide.graph.kinds import is_heavy
from lowtide.graph.layers.fold import folded
from lowtide.graph.layers.ports import Leave
from lowtide.graph.layers.runs import Run, runs_of
from lowtide.policy import policy


class Folding:
    """Folds graphs for one search, and remembers them: a candidate is validated against the one that it came from.

    `layer_starts` explains `most_per_layer`. With `None`, nothing is folded.
    """

    def __init__(self, original: Graph, most_per_layer: float | None) -> None:
        self._most = most_per_layer
        self._sources: dict[tuple[Stack, ...], Graph] = {(): original}
        self.original, self.shorter = original, self.folded(original)

    def folded(self, graph: Graph) -> Graph:
        """`graph` itself if it is folded already, or has no equal layers."""
        shorter = folded(graph, self._most) if self._most is not None and not graph.stacks else graph
        self._sources.setdefault(shorter.stacks, shorter)
        return shorter

    def source_of(self, graph: Graph) -> Graph:
        return self._sources[graph.stacks]


Folder = Callable[[Graph], list[Folding]]


def unfolded_only(graph: Graph) -> list[Folding]:
    return [Folding(graph, None)]


def foldings(graph: Graph) -> list[Folding]:
    """The foldings to search. They include one whose body joins neighbouring layers.

    Joined layers save fewer inputs, but are recomputed together. That loses if the gradients outweigh the inputs.
    """
    ratios = policy().inputs_per_layer
    found = (Folding(graph, ratio) for ratio in ratios)
    return list({tuple(stack.count for stack in each.shorter.stacks): each for each in found}.values())


def loops_only_outside_layers(graph: Graph) -> bool:
    """Whether a folded graph has loops, and none of them is in a body."""
    return bool(graph.stacks) and any(isinstance(op.target, Loop) for op in graph.ops) and has_no_loop_in_a_layer(graph)


def has_no_loop_in_a_layer(graph: Graph) -> bool:
    return not any(isinstance(op.target, Loop) for op in runs_of(graph).stack_of)


def is_one_chain(graph: Graph) -> bool:
    """Whether each folded layer's forward feeds the next. Otherwise they may be the independent terms of a loss."""
    runs = [step for step in runs_of(graph).steps if isinstance(step, Run)]
    forwards = [run for run in runs if any(is_heavy(op) and not op.origin.backward for op in run.calls)]
    ends = [op for run in forwards for op in run.calls if isinstance(op.target, Leave)]
    # Terms hand on scalars and vectors too, such as a running total or batch norm's statistics.
    hand_on = len(ends) == len(forwards) and all(any(not x.is_vector for x in end.values) for end in ends)
    return hand_on and all(earlier in graph.ancestors(later.operands) for earlier, later in pairwise(ends))
