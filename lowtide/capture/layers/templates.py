"""One run's forward and backward, traced apart from the graph around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from lowtide.capture.layers.groups import Member, switches_among
from lowtide.capture.layers.runs import calls_of
from lowtide.compat.aot import Prepared
from lowtide.compat.dynamo_graphs import example_of


@dataclass(frozen=True, eq=False)
class Half:
    """Forward or backward: the `nodes` that make `results` from `inputs`."""

    inputs: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    results: Sequence[fx.Node]


@dataclass(frozen=True, eq=False)
class Template:
    """Forward takes the run's tensors and then its sizes. Backward takes a tangent for each output `with_tangent`."""

    member: Member
    module: fx.GraphModule
    with_tangent: Sequence[int]
    requires_grad: Sequence[bool]

    @property
    def with_gradient(self) -> list[int]:
        """The positions of the tensors whose gradients backward gives."""
        return [at for at, node in enumerate(self._results[len(self.member.outputs) :]) if node is not None]

    def half(self, *, is_backward: bool) -> Half:
        return self._halves[is_backward]

    def changed(self, change: Callable[[fx.GraphModule], fx.GraphModule]) -> Template:
        return replace(self, module=change(self.module))

    @property
    def _results(self) -> Any:
        return self.module.graph.output_node().args[0]

    @cached_property
    def _halves(self) -> tuple[Half, Half]:
        graph, count = self.module.graph, len(self.member.outputs)
        given = list(graph.find_nodes(op="placeholder"))
        primals, tangents = given[: len(given) - len(self.with_tangent)], given[len(given) - len(self.with_tangent) :]
        calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        late = set(tangents)
        for node in calls:
            late.update([node] if not late.isdisjoint(node.all_input_nodes) else ())
        early = set(self._results[:count])
        for node in reversed(calls):
            if node in early or not (node in late or node.meta.get("partitioner_tag", "").endswith("backward")):
                early.update([node, *node.all_input_nodes])
        forward = Half(primals, [node for node in calls if node in early], self._results[:count])
        gradients = [node for node in self._results[count:] if node is not None]
        return forward, Half(tangents, [node for node in calls if node not in early], gradients)


def sizes_for(member: Member) -> list[fx.Node]:
    """All the graph's symbols too, since a trace may need one that only occurs inside a tensor's size."""
    inputs = member.outputs[0].graph.find_nodes(op="placeholder")
    return [*member.sizes, *(node for node in inputs if isinstance(example_of(node), SymInt))]


def template_of(member: Member, whole: Prepared, decompositions: Mapping[Any, Any]) -> Template | None:
    """None if the run does more than compute new tensors from its inputs."""
    with whole.fake_mode:
        tensors = [_like(example_of(node)) for node in member.tensors]
    inputs = [*tensors, *map(example_of, sizes_for(member))]
    with Prepared(_by_itself(member, whole.module), inputs).traced_jointly(decompositions) as traced:
        module, convention = traced.module, traced.convention
    returns, count = convention.returns, len(member.outputs)
    if traced.obstacle or convention.writes_inputs or returns.aliases or returns.count != count:
        return None
    with_tangent = returns.with_tangent if convention.needs_autograd else ()
    return Template(member, module, with_tangent, [each.requires_grad for each in tensors])


def _like(example: Tensor) -> Tensor:
    """Autocast treats a leaf as a weight, and casts it only once."""
    tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
    with torch.enable_grad():
        tensor.requires_grad_(example.requires_grad)
        return tensor if example.is_leaf else tensor.as_strided(example.shape, example.stride())


def _by_itself(member: Member, whole: fx.GraphModule) -> fx.GraphModule:
    """The run, between the calls that set the modes around it."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for number, node in enumerate([*member.tensors, *sizes_for(member)]):
        copies.setdefault(node, graph.placeholder(f"input_{number}"))
    around = set(calls_of(member.run.nodes[0]))
    kept = {*member.run.nodes, *switches_among([x for x in whole.graph.nodes if around.issuperset(calls_of(x))])}
    for node in (node for node in whole.graph.nodes if node in kept):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in member.outputs))
    return fx.GraphModule(whole, graph)
