"""Turns updates through `p.data` into plain writes to `p`.

`p.data = new` gives `p` a second storage while the caller still holds the first. Writing into the first is equivalent
if the graph uses neither afterwards, and no other tensor shares it. The sharing is checked before every run.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lowtide.capture.patches import ownership
from lowtide.capture.patches.inputs import load_through, refuse_reuse, requires_grad, same_layout
from lowtide.compat.dynamo_graphs import note_replacing


def assign_data_in_place(tx: Any, results: list[Any]) -> None:
    graph = tx.output.graph
    assignments = list(filter(_assigns_data, graph.nodes))
    if not assignments:
        return
    order = {node: index for index, node in enumerate(graph.nodes)}
    returned = {result.as_proxy().node for result in results}
    backwards = [order[node] for node in graph.find_nodes(op="call_function", target=torch.autograd.grad)]

    def outlives(nodes: set[Node], moment: int) -> bool:
        return any(order[n] < moment and (n in returned or any(order[u] > moment for u in n.users)) for n in nodes)

    for assignment in assignments:
        target, new = assignment.args[:2]
        if target.op != "placeholder":
            continue
        if not same_layout(target.meta["grapharg"].example, new.meta["example_value"]):
            continue
        old_views = {view for view in _views(target) if view.meta["example_value"] is not target.meta["example_value"]}
        if new in old_views and not new.meta["example_value"]._is_view():  # `p.data -= x` assigns p.data to itself
            _erase(assignment)
            continue
        fresh = {view for node in _bases(new) for view in _views(node)}
        shared = any(node.op == "placeholder" for node in fresh) or outlives(old_views | fresh, order[assignment])
        if shared or any(moment > order[assignment] for moment in backwards):
            refuse_reuse(assignment, "the old or the new data is used after the assignment", "write p.copy_(new)")
            note_replacing(assignment)
            continue
        assignment.op, assignment.target = "call_method", "copy_"
        load_through(target, ownership.with_own_storage)


def hide_data_writes_from_autograd(graph: Graph) -> None:
    """Put `p.data.add_(x)` under `no_grad`, or AOTAutograd takes it for a differentiable change of `p`."""
    weights = [node for node in graph.find_nodes(op="placeholder") if requires_grad(node)]
    for view in set().union(*map(_views, weights)):
        if requires_grad(view):
            continue
        for user in view.users:
            if _writes_to(user, view) and not any(map(requires_grad, user.all_input_nodes)):
                function = getattr(Tensor, str(user.target)) if user.op == "call_method" else user.target
                user.op, user.target = "call_function", _without_grad(function)


@cache
def _without_grad(function: Any) -> Any:
    def without_grad(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    without_grad.__wrapped__ = function  # type: ignore[attr-defined]
    return without_grad


def _writes_to(user: Node, target: Node) -> bool:
    same = user.meta.get("example_value") is target.meta["example_value"]
    return bool(user.args) and user.args[0] is target and (same or user.target is operator.setitem)


def _assigns_data(node: Node) -> bool:
    # Before torch 2.14 the assignment is traced as `set_()`. Unlike the user's own, it then resets the version.
    if node.target is Tensor.set_:
        return any("version" in user.name for user in node.users)
    return getattr(node.target, "__name__", None) == "shallow_copy_data_"


def _erase(assignment: Node) -> None:
    for user in list(assignment.users):
        assignment.graph.erase_node(user)
    assignment.graph.erase_node(assignment)


def _is_alias(node: Node) -> bool:
    """May this node's value share storage with its first argument's?"""
    if not node.args or not isinstance(node.args[0], Node):
        return False
    value, base = node.meta.get("example_value"), node.args[0].meta.get("example_value")
    if not isinstance(value, Tensor):
        return isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value)
    name = getattr(node.target, "__name__", node.target)
    return value is base or value._is_view() or name in ("detach", "_get_data_attr")


def _views(node: Node) -> set[Node]:
    return {node}.union(*(_views(user) for user in node.users if _is_alias(user) and user.args[0] is node))


def _bases(node: Node) -> set[Node]:
    return {node} | _bases(node.args[0]) if _is_alias(node) else {node}  # type: ignore[arg-type]
