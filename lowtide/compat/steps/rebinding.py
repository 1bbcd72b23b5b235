"""`state["m"] = new` and `p.data = new`, turned into writes to the old buffer.

As written, each makes the graph return a second tensor while the caller still holds the first. The write is legal
when nobody else can see the old buffer. What the graph and its frame can see is checked here, once; other holders
are counted before every run, and get to keep the old tensor while the graph writes to a copy.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource
from torch._dynamo.variables import ConstDictVariable, ListVariable, TensorVariable, UserDefinedObjectVariable
from torch.fx import Graph, Node

from lowtide.capture.origins import origin_of
from lowtide.compat import ownership
from lowtide.compat.dynamo_graphs import attach_refusal
from lowtide.report.record import Refusal


@dataclass
class _Slot:
    """A place in a dict, list or object that held `old` before the frame and holds `new` after it."""

    container: Any
    key: Any
    old: Any
    new: Any


def rebind_in_place(tx: Any, results: list[Any], read_afterwards: set[Any]) -> list[Any]:
    tensors = [_value(result) for result in results if isinstance(result, TensorVariable)]
    if any(tensor.requires_grad for tensor in tensors):
        return results  # a later backward may need the old values
    inputs = [arg.fake_tensor for arg in tx.output.graphargs if arg.is_tensor and arg.fake_tensor is not None]
    holders = Counter(map(_storage, tensors + inputs))
    position = {result.as_proxy().node: index for index, result in enumerate(results)}
    results = list(results)
    for slot in _rebound_slots(tx.output.side_effects):
        old, new = slot.old.as_proxy().node, slot.new.as_proxy().node
        if new not in position or old.op != "placeholder" or not _same_layout(_value(slot.old), _value(slot.new)):
            continue
        if slot.old.source in read_afterwards or holders[_storage(_value(slot.old))] > 1:
            _refuse(new, "the old tensor is still in use after the step", "Keep a clone() of it instead.")
        elif _value(slot.old)._version:
            _refuse(new, "the old tensor is also changed in place", "Write the whole update in place.")
        elif holders[_storage(_value(slot.new))] == 1 and not _value(slot.old).requires_grad:
            slot.old.call_method(tx, "copy_", [slot.new], {})
            results[position.pop(new)] = slot.old
            _load_through(old, ownership.take, slot.container, slot.key)
    return results


def _rebound_slots(effects: Any) -> Iterator[_Slot]:
    for real in effects.keepalive:
        container = effects.id_to_variable.get(id(real))
        if container is None or container.source is None or not effects.is_modified(container):
            continue
        pairs: list[tuple[Any, Any]]
        if isinstance(container, ConstDictVariable):
            pairs = [(container.original_items.get(key.vt), new) for key, new in container.items.items()]
        elif isinstance(container, ListVariable):
            pairs = [
                (effects.id_to_variable.get(id(old)), new) for old, new in zip(real, container.items, strict=False)
            ]
        elif isinstance(container, UserDefinedObjectVariable) and hasattr(real, "__dict__"):
            stores = effects.store_attr_mutations.get(container, {})
            pairs = [(effects.id_to_variable.get(id(vars(real).get(name))), new) for name, new in stores.items()]
        else:
            continue
        for old, new in pairs:
            if _is_traced_tensor(old) and _is_traced_tensor(new) and (place := _place(old.source, container.source)):
                yield _Slot(*place, old.unwrap(), new.unwrap())


def _place(source: Any, container: Any) -> tuple[Any, Any] | None:
    """The source of the dict or list that `source` indexes, and the index, if that is `container` or its `__dict__`."""
    attributes = AttrSource(container, "__dict__")
    if isinstance(source, DictGetItemSource | GetItemSource) and source.base in (container, attributes):
        return source.base, source.index
    if type(source) is AttrSource and source.base == container:
        return attributes, source.member
    return None


def drop_gradients_first(output: Any, read_afterwards: set[Any]) -> None:
    """Free a `.grad` that the frame replaces unread before the graph runs, not with the other changes after it."""
    inputs = [(node, node.meta["grapharg"]) for node in output.graph.find_nodes(op="placeholder")]
    read = {*read_afterwards, *(argument.source for node, argument in inputs if node.users)}
    with_gradient_read = {source.base for source in read if getattr(source, "member", None) in ("grad", "_grad")}
    for node, argument in inputs:
        variable = output.side_effects.id_to_variable.get(id(argument.example)) if argument.is_tensor else None
        replaced = variable is not None and "grad" in output.side_effects.store_attr_mutations.get(variable, ())
        if replaced and argument.source not in with_gradient_read and _requires_grad(node):
            _load_through(node, ownership.without_gradient)


def assign_data_in_place(tx: Any, results: list[Any]) -> None:
    graph = tx.output.graph
    assignments = list(graph.find_nodes(op="call_function", target=Tensor.set_))
    if not assignments:
        return
    order = {node: index for index, node in enumerate(graph.nodes)}
    returned = {result.as_proxy().node for result in results}
    backwards = [order[node] for node in graph.find_nodes(op="call_function", target=torch.autograd.grad)]

    def outlives(nodes: set[Node], moment: int) -> bool:
        return any(order[n] < moment and (n in returned or any(order[u] > moment for u in n.users)) for n in nodes)

    for assignment in assignments:
        target, new = assignment.args[:2]
        if target.op != "placeholder" or not any("version" in user.name for user in assignment.users):
            continue  # an explicit set_()
        if not _same_layout(target.meta["grapharg"].example, new.meta["example_value"]):
            continue
        old_views = {view for view in _views(target) if view.meta["example_value"] is not target.meta["example_value"]}
        if new in old_views and not new.meta["example_value"]._is_view():  # `p.data -= x` assigns p.data to itself
            _erase(assignment)
            continue
        fresh = {view for node in _bases(new) for view in _views(node)}
        shared = any(node.op == "placeholder" for node in fresh) or outlives(old_views | fresh, order[assignment])
        if shared or any(moment > order[assignment] for moment in backwards):
            _refuse(assignment, "the old or the new data is used after the assignment", "Write `p.copy_(new)`.")
            continue
        assignment.op, assignment.target = "call_method", "copy_"
        _load_through(target, ownership.with_own_storage)


def hide_data_writes_from_autograd(graph: Graph) -> None:
    """Put `p.data.add_(x)` under `no_grad`, or AOTAutograd takes it for a differentiable change of `p`."""
    weights = [node for node in graph.find_nodes(op="placeholder") if _requires_grad(node)]
    for view in set().union(*map(_views, weights)):
        if _requires_grad(view):
            continue
        for user in view.users:
            if _writes_to(user, view) and not any(map(_requires_grad, user.all_input_nodes)):
                function = getattr(Tensor, str(user.target)) if user.op == "call_method" else user.target
                user.op, user.target = "call_function", _without_grad(function)


@cache
def _without_grad(function: Any) -> Any:
    def without_grad(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return without_grad


def _writes_to(user: Node, target: Node) -> bool:
    same = user.meta.get("example_value") is target.meta["example_value"]
    return bool(user.args) and user.args[0] is target and (same or user.target is operator.setitem)


def _requires_grad(node: Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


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


def _load_through(placeholder: Node, function: Any, *arguments: Any) -> None:
    """Have the frame pass `function(*arguments)` for this input, or with no arguments `function(input)`."""
    load_input = placeholder.meta["grapharg"].reconstruct

    def load(codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(function.__module__, function.__name__))
        for argument in arguments:
            if isinstance(argument, torch._guards.Source):
                codegen(argument)
            else:
                codegen.append_output(codegen.create_load_const(argument))
        if not arguments:
            load_input(codegen)
        codegen.extend_output(create_call_function(len(arguments) or 1, False))

    placeholder.meta["grapharg"].reconstruct = load


def _is_traced_tensor(variable: Any) -> bool:
    return variable is not None and variable.is_realized() and type(variable.unwrap()) is TensorVariable


def _value(variable: Any) -> Tensor:
    return variable.as_proxy().node.meta["example_value"]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    def layout(t: Tensor) -> tuple[Any, ...]:  # as text, so that comparing symbolic sizes adds no guard
        return (
            t.dtype,
            t.device,
            [(str(n), str(s)) for n, s in zip(t.shape, t.stride(), strict=True) if str(n) != "1"],
            t.ndim,
        )

    return a.layout is b.layout is torch.strided and layout(a) == layout(b) and str(a.shape) == str(b.shape)


def _refuse(node: Node, reason: str, hint: str) -> None:
    attach_refusal(node.graph, Refusal("reuse", reason, origin_of(node).source, hint))
