"""Adds a copy of a traced call's nodes to Dynamo's graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch.fx._lazy_graph_module import _make_graph_module

from lowtide.capture.layers.runs import unmarked
from lowtide.compat.caches import is_checkpoint
from lowtide.compat.dynamo_graphs import example_of

Stack = dict[str, tuple[str, type]]


def copy_nodes(
    tx: Any, nodes: Sequence[fx.Node], inputs: Mapping[fx.Node, fx.Node], restacked: Callable[[Stack], Stack]
) -> dict[fx.Node, fx.Node]:
    """The copies get fake tensors of their own, with the autograd graph and the writes that a trace would leave."""
    output, copies = tx.output, dict(inputs)
    fakes = _OnFakes(nn.Module(), graph=fx.Graph())
    fakes.env = {node: example_of(given) for node, given in inputs.items()}
    for node in nodes:
        target = node.target
        if node.op == "get_attr":
            fakes.env[node] = body = _copied_body(output.nn_modules[target], restacked)
            target = output.install_subgraph(str(target).rpartition("_")[0], body)
        else:
            with tx.fake_mode, enable_python_dispatcher():
                fakes.env[node] = fakes.run_node(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copy = copies[node] = output.create_node(node.op, target, args, kwargs, node.name, node.type)
        copy.meta = _restacked_meta(unmarked(node.meta), restacked) | copy.meta
        if "example_value" in node.meta:
            copy.meta["example_value"] = fakes.env[node]
    return copies


class _OnFakes(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if is_checkpoint(target):
            return _OnFakes(args[0]).run(*args[1:], enable_io_processing=False)
        return super().call_function(target, args, kwargs)


def _copied_body(body: fx.GraphModule, restacked: Callable[[Stack], Stack]) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in body.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = _restacked_meta(node.meta, restacked)
    inner = {str(node.target): getattr(body, str(node.target)) for node in graph.find_nodes(op="get_attr")}
    parts = {name: _copied_body(x, restacked) if isinstance(x, fx.GraphModule) else x for name, x in inner.items()}
    copy = _make_graph_module(parts, graph)
    copy.meta.update(body.meta)
    return copy


def _restacked_meta(meta: dict[str, Any], restacked: Callable[[Stack], Stack]) -> dict[str, Any]:
    return meta | {"nn_module_stack": restacked(meta.get("nn_module_stack", {}))}
