"""What Dynamo attaches to its graphs, and AOTAutograd expects to find on an edited copy of one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from lowtide.remarks import Refusal

# The calls that stand for `with torch.autocast(...)`. The second takes the result of the first.
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast  # type: ignore[attr-defined]
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def attach_refusal(graph: Graph, refusal: Refusal) -> None:
    """Something that the front end left alone while tracing, for `explain` to report whenever the graph runs."""
    vars(graph).setdefault("_lowtide_refusals", {})[refusal] = None


def attached_refusals(graph: Graph) -> list[Refusal]:
    return list(vars(graph).get("_lowtide_refusals", ()))


def note_watched_errors(module: GraphModule) -> None:
    """Its frame asserts or has handlers, and can run as written if the graph cannot serve those."""
    module.meta["lowtide_watched_errors"] = True


def has_watched_errors(module: GraphModule) -> bool:
    return "lowtide_watched_errors" in module.meta


def note_replacing(node: Node) -> None:
    """Its result takes the place of a tensor that eager frees at that point, and that a graph's caller still holds."""
    node.meta["lowtide_replaces"] = True


def replacing_nodes(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if "lowtide_replaces" in node.meta]


def has_transform(module: GraphModule) -> bool:
    """Whether it enters `vmap`, `grad` or forward-mode differentiation, whose levels outlast a failed run."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    return any(name.endswith(("_increment_nesting", "_enter_dual_level")) for name in names)


def example_of(node: Node) -> Any:
    """The fake tensor or symbolic number that Dynamo traced it with, if any."""
    return node.meta.get("example_value")


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors, real or fake, that share their memory."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def is_boxed_number(node: Node) -> bool:
    """Is this input a Python number, which the frame passes as a tensor?"""
    return node.op == "placeholder" and getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def copy_node(graph: Graph, node: Node, operand: Callable[[Node], Any]) -> Node:
    copy = graph.node_copy(node, operand)
    if hasattr(node, "_dynamo_source"):
        copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy


def new_input(graph: Graph, name: str) -> Node:
    node = graph.placeholder(name)
    node._dynamo_source = None  # type: ignore[attr-defined]
    return node


def module_like(module: GraphModule, graph: Graph) -> GraphModule:
    copy = GraphModule(module, graph)
    for refusal in attached_refusals(module.graph):
        attach_refusal(copy.graph, refusal)
    copy.meta = dict(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(module, name):
            setattr(copy, name, getattr(module, name))
    return copy
