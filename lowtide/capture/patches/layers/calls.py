"""Traces the call of a layer in a stack, or copies an earlier layer's.

A call is copied only once two layers have given the same trace. That rules out code which reaches a particular layer
by another way than `self`, and a first layer that sets something up for the rest.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo.source import LocalSource, is_from_source
from torch._dynamo.variables import ConstantVariable, ListVariable, TensorVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.nn_module import record_nn_module_stack

from lowtide.capture.layers.runs import Run, kind_of, mark_as_one_call
from lowtide.capture.patches.intercept import fallbacks, notes
from lowtide.capture.patches.layers.copying import Stack, copy_nodes
from lowtide.capture.patches.layers.likeness import Conditions, mover
from lowtide.capture.patches.layers.snapshots import Snapshot
from lowtide.compat.dataless import is_plain_fake
from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.dynamo_graphs import example_of, is_boxed_number

_IS_NUMBERED = re.compile(r"\['?\d+'?\]$")
# Enough for a stack in which several kinds of layer take turns.
_CALLS_KEPT = 8
_ANY_LAYER = LocalSource("layer")


class _Unrepeatable(Exception):
    """The call did something that a copy of its nodes would not."""


@dataclass
class _Stacks:
    calls: dict[type, deque[_Call]] = field(default_factory=lambda: defaultdict(partial(deque, maxlen=_CALLS_KEPT)))


def call_layer(trace: Callable[[], VariableTracker], layer: Any, tx: Any, arguments: Any) -> VariableTracker:
    """`trace` has Dynamo follow the call."""
    if not _may_repeat(layer, tx):
        return trace()
    earlier, before = notes(tx.output, _Stacks).calls[type(layer.value)], Snapshot(tx, arguments)
    alike = [call for call in reversed(earlier) if call.before.state == before.state and call.modes.check()]
    for call in (call for call in alike if call.is_confirmed):
        if (result := call.repeated(tx, layer, before)) is not None:
            return result
    last, modes = _last_call(tx.output.graph), GlobalStateGuard()
    result = trace()
    nodes = [*takewhile(lambda node: node is not last and node.op != "placeholder", reversed(tx.output.graph.nodes))]
    if not nodes or not modes.check():
        return result
    mark_as_one_call(nodes)
    after = Snapshot(tx, arguments)
    if (after.state, after.nodes) == (before.state, before.nodes):
        try:
            call = _Call(tx, layer.source, before, modes, nodes[::-1], result)
        except _Unrepeatable:
            return result
        call.is_confirmed = any(each.key == call.key and each.root != call.root for each in alike)
        earlier.append(call)
    return result


def _may_repeat(layer: Any, tx: Any) -> bool:
    is_in_a_stack = layer.source is not None and _IS_NUMBERED.search(layer.source.name)
    is_plain = tx.output.current_tracer.parent is None and torch._C._functorch.peek_interpreter_stack() is None
    has_parts = next(layer.value.children(), None) is not None
    return bool(is_in_a_stack and is_plain and has_parts) and fallbacks().options.allows("trace_once")


def _last_call(graph: fx.Graph) -> fx.Node | None:
    return next(iter(reversed(graph.nodes)), None)


class _Call:
    """A traced call. Its `key` is equal for layers whose nodes differ only in their own tensors and arguments."""

    def __init__(self, tx: Any, root: Any, before: Snapshot, modes: Any, nodes: list[fx.Node], result: Any) -> None:
        self.output, self.root, self.before, self.modes, self.is_confirmed = tx.output, root, before, modes, False
        self.depth, self.run = len(tx.nn_module_stack), Run.of(nodes, tx.output.nn_modules.__getitem__)
        if not all(map(self._can_be_copied, nodes)):
            raise _Unrepeatable
        self.result, anywhere = self._returned(result), mover(root, _ANY_LAYER)
        self.key = self.run.key, [anywhere(self._role(node)) for node in self.run.inputs], self.result

    def repeated(self, tx: Any, layer: Any, before: Snapshot) -> VariableTracker | None:
        """The result of `layer`'s call, whose nodes are added to the graph. None if it is not like this one."""
        moved = mover(self.root, layer.source)
        if not self._conditions.hold_for(moved) or (tensors := self._tensors(tx, moved)) is None:
            return None
        self._conditions.impose_on(moved)
        given = tensors | dict(enumerate(before.nodes))
        inputs = {node: given.get(self._role(node), node) for node in self.run.inputs}
        with record_nn_module_stack(str(id(layer.value)), layer.get_nn_module_stack_source(), tx, layer.value):
            copies = copy_nodes(tx, self.run.nodes, inputs, partial(self._restacked, dict(tx.nn_module_stack)))
        made = [copies[node] for node in self.run.nodes]
        mark_as_one_call(made)
        return _built(tx, self.result, made, before.variables, {})

    @cached_property
    def _conditions(self) -> Conditions:
        return Conditions(self.output, self.root)

    def _tensors(self, tx: Any, moved: Callable[[Any], Any]) -> dict[Hashable, fx.Node] | None:
        """For each of this layer's tensors, the graph's input for the other layer's. None if one is unlike."""
        found: dict[Hashable, fx.Node] = {}
        for source in self._conditions.tensors:
            ours, theirs = (VariableBuilder(tx, x)(self._conditions.value_at(x)) for x in (source, moved(source)))
            if type(ours) is not TensorVariable or type(theirs) is not TensorVariable:
                return None
            found[source] = theirs.as_proxy().node
            if kind_of(example_of(found[source])) != kind_of(example_of(ours.as_proxy().node)):
                return None
        return found

    def _role(self, node: fx.Node) -> Hashable:
        """An argument's position, the source of one of the layer's own tensors, or else the node itself."""
        if node in self.before.nodes:
            return self.before.nodes.index(node)
        is_size = isinstance(example_of(node), torch.SymInt)
        if node.op != "placeholder":
            if not is_size:
                raise _Unrepeatable
            return node
        source = node.meta["grapharg"].source
        if source is None or not is_from_source(source, self.root):
            return node
        if is_size or is_boxed_number(node):
            raise _Unrepeatable
        return source

    def _can_be_copied(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            return isinstance(self.output.nn_modules[node.target], fx.GraphModule)
        tensors = [each for each in tree_leaves(node.meta.get("example_value")) if isinstance(each, torch.Tensor)]
        is_plain = all(map(is_plain_fake, tensors)) and "unbacked_bindings" not in node.meta
        return is_plain and node.op != "call_module" and node.target is not torch.autograd.grad

    def _returned(self, variable: Any) -> tuple[Any, ...]:
        variable = variable.unwrap()
        if type(variable) is ConstantVariable and variable.value is None:
            return (ConstantVariable,)
        if type(variable) in (TupleVariable, ListVariable) and variable.source is None:
            return type(variable), *map(self._returned, variable.items)
        for at, argument in enumerate(self.before.variables):
            if argument is variable:
                return VariableTracker, at
        is_plain = type(variable) is TensorVariable and not self.output.side_effects.has_pending_mutation(variable)
        if not is_plain or variable.as_proxy().node not in self.run.nodes:
            raise _Unrepeatable
        return TensorVariable, self.run.nodes.index(variable.as_proxy().node)

    def _restacked(self, outer: Stack, stack: Stack) -> Stack:
        """`outer` ends with the layer that takes this one's place."""
        if len(entries := list(stack.items())) <= self.depth:
            return outer
        old, new = entries[self.depth][1][0], next(reversed(outer.values()))[0]
        return outer | {key: (path.replace(old, new, 1), kind) for key, (path, kind) in entries[self.depth + 1 :]}


def _built(tx: Any, result: tuple[Any, ...], made: list[fx.Node], given: list[Any], tensors: dict[int, Any]) -> Any:
    kind, *parts = result
    if kind is ConstantVariable:
        return ConstantVariable.create(None)
    if kind is VariableTracker:
        return given[parts[0]]
    if kind is not TensorVariable:
        return kind([_built(tx, part, made, given, tensors) for part in parts], mutation_type=ValueMutationNew())
    if parts[0] not in tensors:
        node = made[parts[0]]
        tensors[parts[0]] = wrap_fx_proxy(
            tx, tx.output.current_tracer.proxy(node), example_value=node.meta.pop("example_value")
        )
    return tensors[parts[0]]
