"""From the memory of a folded body to the memory of all the layers that it stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lowtide.cost.lifetimes import Lifetime
from lowtide.graph.intrinsics import surroundings_of
from lowtide.graph.ir import Graph, Op
from lowtide.graph.layers.ports import Collect, Leave, Pick
from lowtide.graph.layers.runs import Run, runs_of
from lowtide.graph.transfers import device_of, home_of, starts_in


def in_other_layers(graph: Graph, kernels: Sequence[Op], lifetimes: Sequence[Lifetime]) -> Iterator[Lifetime]:
    """One more lifetime for each value of a body that outlives its run: that of its copies in the other layers.

    During a run, what the layers leave behind grows, and what they use up shrinks, by the same bytes at each layer.
    So the peak is at the first layer or at the last, and the run is estimated as that layer.
    """
    run_of, spans = _runs_among(graph, kernels)
    run_at = {index: run for run, (first, last) in spans.items() for index in range(first, last + 1)}
    returned = set() if surroundings_of(graph).drops_gradients else set(map(graph.root, graph.returned))
    lasting, growth = [], Counter[Run]()
    for lifetime in lifetimes:
        maker = graph.producer[lifetime.value]
        made_in = None if isinstance(maker.target, (Leave, Collect)) else run_of.get(maker)
        ends_in = None if lifetime.value in returned else run_at.get(lifetime.last)
        if made_in and ends_in is not made_in:
            lasting.append((lifetime, made_in, ends_in))
            growth[made_in] += lifetime.nbytes
            if ends_in:
                growth[ends_in] -= lifetime.nbytes
    for lifetime, made_in, ends_in in lasting:
        first = spans[made_in][0] if growth[made_in] >= 0 else spans[made_in][1] + 1
        last = lifetime.last if ends_in is None else spans[ends_in][1] if growth[ends_in] < 0 else spans[ends_in][0] - 1
        if first <= last:
            yield replace(lifetime, nbytes=(made_in.stack.count - 1) * lifetime.nbytes, first=first, last=last)


def in_transit(graph: Graph, kernels: Sequence[Op]) -> Iterator[Lifetime]:
    """What the prefetcher will add to a layer of hosted weights: the next one's tensors, and those of the last."""
    run_of, spans = _runs_among(graph, kernels) if graph.hosting else ({}, {})
    for start in filter(run_of.__contains__, starts_in(graph)):
        moving = start.result.like(name=f"{home_of(start)}_in_transit", device=device_of(start))
        yield Lifetime(moving, graph.nbytes(moving), *spans[run_of[start]])


def _runs_among(graph: Graph, kernels: Sequence[Op]) -> tuple[dict[Op, Run], dict[Run, list[int]]]:
    """Each op's run, and each run's first and last kernel."""
    run_of = {op: step for step in runs_of(graph).steps if isinstance(step, Run) for op in step.calls}
    spans: dict[Run, list[int]] = {}
    for index, op in enumerate(kernels):
        if op in run_of:
            spans.setdefault(run_of[op], [index, index])[1] = index
    return run_of, spans


def is_pick_of_inputs(graph: Graph, op: Op) -> bool:
    """Its result then takes no memory of its own."""
    return isinstance(op.target, Pick) and graph.root(op.args[0]) not in graph.producer
