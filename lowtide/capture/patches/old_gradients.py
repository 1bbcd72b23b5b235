"""Frees a `.grad` that the frame replaces without reading it as early as eager does, not after the graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import TensorVariable
from torch.fx import Graph, Node

from lowtide.capture.patches import ownership
from lowtide.capture.patches.inputs import load_through, requires_grad
from lowtide.capture.patches.intercept import intercepts, notes
from lowtide.execute.failures import RELEASE_GRADIENTS


@dataclass
class _Cleared:
    after: dict[Any, Node] = field(default_factory=dict)  # by variable, the last node when its `.grad` was replaced
    in_backward: bool = False


@contextmanager
def accumulating(output: Any) -> Iterator[None]:
    """`backward()` sets a `.grad` only if there is none."""
    cleared = notes(output, _Cleared)
    cleared.in_backward = True
    try:
        yield
    finally:
        cleared.in_backward = False


@intercepts(SideEffects, "store_attr")
def _note_clearing(store: Any, effects: Any, owner: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    if name == "grad" and isinstance(owner, TensorVariable) and not effects.has_pending_mutation_of_attr(owner, name):
        output = effects.output_graph_weakref()
        if not notes(output, _Cleared).in_backward:
            notes(output, _Cleared).after[owner] = next(iter(reversed(output.root_tracer.graph.nodes)))
    store(effects, owner, name, value, *args, **kwargs)


def drop_gradients_first(output: Any, read_afterwards: set[Any]) -> None:
    inputs = [(node, node.meta["grapharg"]) for node in output.graph.find_nodes(op="placeholder")]
    read = {*read_afterwards, *(argument.source for node, argument in inputs if node.users)}
    with_gradient_read = {source.base for source in read if getattr(source, "member", None) in ("grad", "_grad")}
    cleared, moments = notes(output, _Cleared).after, []
    for node, argument in inputs:
        variable = output.side_effects.id_to_variable.get(id(argument.example)) if argument.is_tensor else None
        if variable in cleared and argument.source not in with_gradient_read and requires_grad(node):
            moment = _last_call(cleared[variable])
            # If a check before that moment fails, eager still has the gradient.
            load_through(node, ownership.with_gradient_aside if moment else ownership.without_gradient)
            moments += [moment] if moment else []
    if moments:
        _release_after(output.graph, set(moments))


def _last_call(node: Node) -> Node | None:
    while node._erased:
        node = node.prev
    return None if node.op in ("placeholder", "root") else node


def _release_after(graph: Graph, moments: set[Node]) -> None:
    with graph.inserting_after(next(node for node in reversed(graph.nodes) if node in moments)):
        graph.call_function(RELEASE_GRADIENTS)
