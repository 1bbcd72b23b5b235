"""The pass `offload`. It decides what moves. Once a plan is chosen, `overlap.py` decides how early."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.graph.kinds import is_eviction, is_fetch
from lowtide.graph.layers.runs import bytes_in_all_layers
from lowtide.graph.transfers import waits_too_weak
from lowtide.passes.host.activations import with_activations_moved, worth_moving
from lowtide.passes.host.state import with_state_moved
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite
from lowtide.units import size_text


def offload(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, rewrites = candidate.graph, []
    if context.options.offloads("activations") and (saved := worth_moving(graph, candidate.estimate)):
        nbytes = sum(bytes_in_all_layers(graph, value) for value in saved)
        detail = f"keeps {size_text(nbytes)} of activations on the host until backward"
        rewrites.append(Rewrite("offload", detail, saved[0].origin.source))
        graph = with_activations_moved(graph, saved, context.options.executor)
    if state := [op for op in graph.ops if is_eviction(op)] or [op for op in graph.ops if is_fetch(op)]:
        nbytes = sum(bytes_in_all_layers(graph, op.result) for op in state)
        detail = f"keeps {size_text(nbytes)} of state on the host between updates"
        rewrites.append(Rewrite("offload", detail, state[0].origin.source))
        graph = with_state_moved(graph)
    if rewrites:
        blocking = {wait: [wait.but(kwargs={"on_host": True})] for wait, _ in waits_too_weak(graph)}
        yield Proposal(graph.replacing(blocking), rewrites)
