"""The pass `offload`. It decides what moves. Once a plan is chosen, `overlap.py` decides how early."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.graph.ir import Graph
from lowtide.graph.kinds import is_eviction
from lowtide.graph.layers.runs import bytes_in_all_layers
from lowtide.graph.transfers import waits_too_weak
from lowtide.passes.host.activations import with_activations_moved, worth_moving
from lowtide.passes.host.inputs import with_inputs_moved
from lowtide.passes.host.results import with_gradients_moved, with_state_moved
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite
from lowtide.units import size_text


def offload(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, is_asked = candidate.graph, context.options.offloads("activations")
    saved = (
        worth_moving(graph, candidate.estimate, only_inputs=not is_asked) if is_asked or graph.hosting.stashes else []
    )
    made = [op.result for op in graph.ops if is_eviction(op)]
    gradients = [graph.inputs[position] for position in graph.hosting.gradients]
    sizes = {
        "activations on the host until backward": sum(bytes_in_all_layers(graph, value) for value in saved),
        "weights or state on the host between their uses": sum(map(graph.nbytes, graph.hosting.inputs)),
        "gradients on the host until the update": sum(map(graph.nbytes, gradients)),
        "new state on the host between updates": sum(bytes_in_all_layers(graph, value) for value in made),
    }
    if any(sizes.values()):
        source = next((value.origin.source for value in (*saved, *made)), "")
        graph = with_activations_moved(graph, saved, context.options.executor) if saved else graph
        rewrites = [Rewrite("offload", f"keeps {size_text(n)} of {what}", source) for what, n in sizes.items() if n]
        yield Proposal(with_hosted_moved(graph, context.options.executor), rewrites)


def with_hosted_moved(graph: Graph, executor: str) -> Graph:
    """With the transfers that it cannot run without, if it lacks them."""
    graph = with_inputs_moved(with_gradients_moved(with_state_moved(graph), executor), executor)
    blocking = {wait: [wait.but(kwargs={**wait.kwargs, "on_host": True})] for wait, _ in waits_too_weak(graph)}
    return graph.replacing(blocking) if blocking else graph
