"""Python arithmetic stays in Python.

Dynamo's graph mixes tensor operators with arithmetic on numbers: `lr / (1 - beta ** step)` before them, and
`total + loss.item()` after. This lifts both out into a plain function around the compiled graph. The numbers are
then eager's to the last bit, any function of them is allowed, and the graph sees each as a tensor with no dimensions.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from lowtide.capture.stand_ins import SCALED, scaled
from lowtide.compat.dynamo_graphs import copy_node, is_boxed_number, module_like, new_input

Compiler = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "pow", "multiply", "divide", "subtract", "rsub"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_TOTAL = {"add", "sub", "mul", "neg", "pos", "abs", "min", "max", "float", "not", "scalar_tensor", *_COMPARISONS}
_BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max"}
# These store a number in their result.
_FILLS = {"fill", "masked_fill", "where"}
_FACTORIES = {"full", "full_like", "new_full", "tensor", "as_tensor", "new_tensor", "scalar_tensor"}


def compile_around_scalars(module: GraphModule, inputs: Sequence[Any], compile_tensors: Compiler) -> Callable[..., Any]:
    """Give `compile_tensors` the tensor part of Dynamo's graph, and return a function with the whole's signature."""
    nodes = list(module.graph.nodes)
    before, after = _known_before(nodes), _wanted_after(nodes)
    amounts = _amounts(nodes, before)
    spare = _spare_inputs(nodes, amounts)
    hands_back = any(node.op == "placeholder" for node in nodes[-1].all_input_nodes)
    if not (
        after or spare or hands_back or any(_tensor_operands(node, amounts) for node in nodes) or _has_floats(before)
    ):
        return compile_tensors(module, list(inputs))
    split = _Split(nodes, inputs, before, after, amounts, spare)
    return split.outer_function(compile_tensors(module_like(module, split.inner), split.examples))


def takes_changing_numbers(name: str) -> bool:
    """Whether the operator of this name can take its numbers as tensors."""
    return name in SCALED or any(name in names for names in (_ARITHMETIC, _COMPARISONS, _BOUNDS, _FILLS))


def feeds_a_tensor(number: Node) -> bool:
    return any(feeds_a_tensor(user) if _is_number(user) else user.op != "output" for user in number.users)


def may_raise(number: Node) -> bool:
    """Whether arithmetic on this number could raise. If so it cannot run after the graph, when updates are done."""
    return any(not _is_harmless(user, number) or may_raise(user) for user in number.users if _is_number(user))


def _is_harmless(use: Node, number: Node) -> bool:
    name = _name(use).removeprefix("sym_")
    return name in _TOTAL or (name in ("truediv", "floordiv", "mod") and use.args[1] is not number)


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_number(node: Node) -> bool:
    if node.target is torch.scalar_tensor:  # how Dynamo returns a float
        return all(user.op == "output" for user in node.users)
    return isinstance(_value(node), SymInt | SymFloat | SymBool | int | float)


def _is_item(node: Node) -> bool:
    return node.op == "call_method" and node.target == "item"


def _known_before(nodes: list[Node]) -> set[Node]:
    """The numbers that depend on no tensor's contents, and so can be computed before the graph."""
    known: set[Node] = set()
    for node in filter(_is_number, nodes):
        sources = node.all_input_nodes
        if is_boxed_number(sources[0]) if _is_item(node) else known.issuperset(sources):
            known.add(node)
    return known


def _wanted_after(nodes: list[Node]) -> set[Node]:
    """The numbers that are read from tensors and never go back into one."""
    wanted: set[Node] = set()
    for node in filter(_is_number, nodes):
        starts = _is_item(node) and not is_boxed_number(node.all_input_nodes[0]) and not feeds_a_tensor(node)
        if starts or not wanted.isdisjoint(node.all_input_nodes):
            wanted.add(node)
    return wanted


def _has_floats(numbers: set[Node]) -> bool:
    return any(isinstance(_value(node), SymFloat) for node in numbers)


def _amounts(nodes: list[Node], before: set[Node]) -> set[Node]:
    """The floats, and the integers that are no tensor's size: rates and step counters."""
    inputs = [_value(node) for node in nodes if node.op == "placeholder"]
    sizes = set().union(*(free_symbols(value) for value in inputs if isinstance(value, Tensor)))

    def is_counter(value: Any) -> bool:
        return isinstance(value, SymInt) and sizes.isdisjoint(free_symbols(value))

    return {node for node in before if isinstance(_value(node), SymFloat) or is_counter(_value(node))}


def _spare_inputs(nodes: list[Node], amounts: set[Node]) -> set[Node]:
    """The inputs that no tensor operator needs once the amounts have been worked out."""

    def needed(node: Node) -> bool:
        return not isinstance(_value(node), SymFloat) and any(needs(user, node) for user in node.users)

    def needs(user: Node, node: Node) -> bool:
        if _is_number(user):
            return needed(user)
        return user.op != "output" and node not in _tensor_operands(user, amounts)

    inputs = [node for node in nodes if node.op == "placeholder"]
    return {node for node in inputs if (node in amounts or is_boxed_number(node)) and not needed(node)}


class _Split:
    def __init__(
        self,
        nodes: list[Node],
        inputs: Sequence[Any],
        before: set[Node],
        after: set[Node],
        amounts: set[Node],
        spare: set[Node],
    ) -> None:
        self.nodes, self.before, self.after, self.amounts = nodes, before, after, amounts
        self.inner = Graph()
        self.copies: dict[Node, Node] = {}
        self.outputs: dict[Node, Node] = {}
        self.scalars: dict[tuple[Any, torch.dtype], tuple[Node, Node]] = {}  # the number, and the input that holds it
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self.inputs = [node for node in placeholders if node not in spare]
        self.examples = [value for node, value in zip(placeholders, inputs, strict=True) if node not in spare]
        for node in self.inputs:
            self.copies[node] = copy_node(self.inner, node, self.copies.__getitem__)
        outside = before | after
        for node in nodes:
            if node.op not in ("placeholder", "output") and node not in outside:
                self.copies[node] = self._copy_operator(node)
            elif node in after and _is_item(node):  # a copy, since the tensor may change before it is read
                detached = self.inner.call_method("detach", (self.copies[node.all_input_nodes[0]],))
                self.outputs[node] = self.inner.call_method("clone", (detached,))
        for node in nodes:
            if node.op == "output" or (node in after and not _is_item(node)):
                inside = (x for x in node.all_input_nodes if x not in outside and x.op != "placeholder")
                self.outputs.update((source, self.copies[source]) for source in inside)
        self.inner.output(tuple(self.outputs.values()))

    def _copy_operator(self, node: Node) -> Node:
        dtype, numbers = _operand_type(node), _tensor_operands(node, self.amounts)
        if dtype is None or not numbers:
            return copy_node(self.inner, node, self._operand)
        if _name(node) in _FACTORIES:
            zeros = copy_node(self.inner, node, lambda n: 0.0 if n in numbers else self._operand(n))
            return self.inner.call_method("add_", (zeros, self._contents(node, numbers, dtype)))
        copy = copy_node(self.inner, node, lambda n: self._scalar(n, dtype) if n in numbers else self._operand(n))
        if _name(node) in _BOUNDS:  # both bounds must be tensors, or neither
            constant = {"dtype": dtype, "device": _value(node).device}
            with self.inner.inserting_before(copy):
                bounds = [self._bound(bound, constant) for bound in [*copy.args[1:], *copy.kwargs.values()]]
            copy.args, copy.kwargs = (
                (copy.args[0], *bounds[: len(copy.args) - 1]),
                dict(zip(copy.kwargs, bounds[len(copy.args) - 1 :], strict=True)),
            )
        elif node.target in (operator.add, operator.mul) and node.args[0] in numbers:
            copy.args = copy.args[::-1]  # ATen keeps a scalar's precision only when it comes second
        if _value(node).ndim == 0:  # unlike a number, a tensor can promote a 0-dim operand
            return self.inner.call_method("to", (copy, _value(node).dtype))
        return copy

    def _contents(self, factory: Node, numbers: list[Node], dtype: torch.dtype) -> Node:
        """The changing part of what `torch.full(size, a)` or `torch.tensor([a, 1.0])` holds."""
        data = _argument_with(factory, numbers)
        if isinstance(data, Node):
            return self._scalar(data, dtype)
        zero = self.inner.call_function(torch.zeros, ((),), {"dtype": dtype, "device": "cpu"})
        items = [self._scalar(each, dtype) if each in numbers else zero for each in data]
        return self.inner.call_method("to", (self.inner.call_function(torch.stack, (items,)), _value(factory).device))

    def _bound(self, bound: Any, like: dict[str, Any]) -> Any:
        if isinstance(bound, Node):
            return self.inner.call_method("to", (bound, like["device"]))
        return None if bound is None else self.inner.call_function(torch.full, ((), bound), like)

    def _operand(self, node: Node) -> Any:
        if node in self.copies:
            return self.copies[node]
        if any(isinstance(_value(n), SymFloat) for n in (node, *node.all_input_nodes)):
            return guard_scalar(_value(node))  # this operator needs a real number, so specialise on its value
        self.copies[node] = copy_node(self.inner, node, self._operand)
        return self.copies[node]

    def _scalar(self, number: Node, dtype: torch.dtype) -> Node:
        key = _value(number).node.expr, dtype
        if key not in self.scalars:
            last = self.inner.find_nodes(op="placeholder")[-1:]
            with self.inner.inserting_after(last[0]) if last else self.inner.inserting_before(None):
                self.scalars[key] = number, new_input(self.inner, f"scalar_{len(self.scalars)}")
            self.examples.append(torch.ones((), dtype=dtype, device="cpu"))
            self.scalars[key][1].meta["example_value"] = self.examples[-1]
        return self.scalars[key][1]

    def outer_function(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run_graph(*arguments: Any) -> Any:
            return compiled(*arguments)

        outer = Graph()
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            if node.op == "placeholder" or node in self.before:
                copies[node] = outer.node_copy(node, copies.__getitem__)
        arguments = [copies[node] for node in self.inputs]
        for (_, dtype), (number, _) in self.scalars.items():
            arguments.append(outer.call_function(torch.full, ((), copies[number]), {"dtype": dtype, "device": "cpu"}))
        results = outer.call_function(run_graph, tuple(arguments))
        for index, node in enumerate(self.outputs):
            copies[node] = outer.call_function(operator.getitem, (results, index))
            if node in self.after:
                copies[node] = outer.call_method("item", (copies[node],))
        for node in self.nodes:
            if (node in self.after and node not in self.outputs) or node.op == "output":
                copies[node] = outer.node_copy(node, copies.__getitem__)
        for node in outer.nodes:
            node.type = None
        return GraphModule(torch.nn.Module(), outer).forward


def _name(node: Node) -> str:
    target = node.target if isinstance(node.target, str) else inspect.unwrap(node.target)
    name = target if isinstance(target, str) else target.__name__
    in_place = getattr(target, "__module__", None) == "_operator" and name.startswith("i")
    return name[in_place:].removesuffix("_")


def _operand_type(node: Node) -> torch.dtype | None:
    """The type in which this operator would use a number, if a tensor can stand in for one."""
    result, name = _value(node), _name(node)
    tensors = [_value(n) for n in node.all_input_nodes if isinstance(_value(n), Tensor)]
    if not isinstance(result, Tensor):
        return None
    if name in _FACTORIES:
        is_plain = result.is_floating_point() and not result.requires_grad
        floats = [each for each in node.all_input_nodes if isinstance(_value(each), SymFloat)]
        return result.dtype if is_plain and _argument_with(node, floats) is not None else None
    if not tensors:
        return None
    if name in _COMPARISONS:
        return torch.result_type(tensors[0], 0.5)
    if name in _BOUNDS or (name in _FILLS and result.is_floating_point()):
        return result.dtype
    is_arithmetic = name in _ARITHMETIC and not isinstance(node.kwargs.get("alpha"), Node)
    if (is_arithmetic or name == scaled.__name__) and result.is_floating_point():
        return torch.promote_types(result.dtype, torch.float32)
    return None


def _argument_with(factory: Node, numbers: list[Node]) -> Any:
    """The argument that is the one number, or a flat list with all of them."""
    for argument in (*factory.args, *factory.kwargs.values()):
        items = argument if isinstance(argument, list | tuple) else [argument]
        if numbers and all(number in items for number in numbers):
            return argument
    return None


def _tensor_operands(node: Node, amounts: set[Node]) -> list[Node]:
    """The numbers that this operator gets as tensors."""
    numbers = [each for each in node.all_input_nodes if each in amounts]
    if not numbers or _is_number(node) or _operand_type(node) is None:
        return []
    # Passes can see through a symbolic integer, so one stays unless it only scales an update.
    result = _value(node)
    takes_counters = result.is_floating_point() and not result.requires_grad and _name(node) not in _FACTORIES
    return [number for number in numbers if takes_counters or isinstance(_value(number), SymFloat)]
