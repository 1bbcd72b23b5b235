"""Reading a traced ATen FX graph into the IR."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from lowtide.compat.symbolic import SYMBOLIC_NUMBERS, expression_of
from lowtide.graph.intrinsics import Constant
from lowtide.graph.ir import NOWHERE, Op, Origin, Value, map_leaves
from lowtide.graph.sizes import normal, symbols_in


class UnsupportedGraphError(Exception):
    """The graph holds something that the IR cannot express. It can still run as it is."""


class Reader:
    """Turns nodes into ops. Numbers that follow from the `known` symbols become expressions, not ops."""

    def __init__(
        self,
        module: fx.GraphModule,
        known: set[sympy.Symbol],
        expression: Callable[[Any], Any] = expression_of,
        origin: Callable[[fx.Node], Origin] = lambda node: NOWHERE,
    ) -> None:
        self.module, self.known, self.expression, self.origin = module, known, expression, origin
        self.meaning: dict[fx.Node, Any] = {}
        self.nodes: dict[Op, fx.Node] = {}

    def read(self, arguments: Sequence[Any]) -> tuple[list[Op], Any]:
        """The ops and the outputs, given what each placeholder stands for."""
        graph = self.module.graph
        self.meaning.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                self._read_attribute(node)
            elif node.op == "call_function":
                self._read_call(node)
            elif node.op not in ("placeholder", "output"):
                raise UnsupportedGraphError(f"it holds a {node.op} node")
        # Constants go first, where they do not split a run of kernels in two.
        ops = sorted(self.nodes, key=lambda op: not isinstance(op.target, Constant))
        return ops, self._resolve(graph.output_node().args[0])

    def value(self, name: str, example: Any, origin: Origin = NOWHERE) -> Value:
        if not isinstance(example, torch.Tensor):
            return Value(name, origin=origin)
        if example.layout is not torch.strided:
            raise UnsupportedGraphError(f"{name} is a {example.layout} tensor")
        shape, stride = (tuple(normal(self.expression(x)) for x in each) for each in (example.shape, example.stride()))
        if not symbols_in((*shape, *stride)) <= self.known:
            raise UnsupportedGraphError(f"the shape of {name} depends on data")
        return Value(name, shape, stride, example.dtype, example.device, origin)

    def _read_attribute(self, node: fx.Node) -> None:
        attribute = operator.attrgetter(str(node.target))(self.module)
        self.meaning[node] = attribute
        if isinstance(attribute, torch.Tensor):
            self.meaning[node] = self.value(node.name, attribute)
            self.nodes[Op(Constant(attribute), (), {}, (self.meaning[node],))] = node

    def _read_call(self, node: fx.Node) -> None:
        example, origin = node.meta.get("val"), self.origin(node)
        args, kwargs = self._resolve((node.args, node.kwargs))
        if isinstance(example, (*SYMBOLIC_NUMBERS, int, float)) and self._follows_from_sizes(example, node):
            self.meaning[node] = self.expression(example)
        elif node.target is operator.getitem and isinstance(args[0], (tuple, list)):
            self.meaning[node] = args[0][args[1]]
        else:
            unpacks = isinstance(example, (tuple, list))
            items = example if isinstance(example, (tuple, list)) else ()
            if any(isinstance(item, (tuple, list)) for item in items):
                raise UnsupportedGraphError(f"{node.target} returns nested lists")
            named = [(f"{node.name}_{i}", x) for i, x in enumerate(items)] if unpacks else [(node.name, example)]
            results = tuple(None if x is None else self.value(name, x, origin) for name, x in named)
            if example is None and node.users:
                raise UnsupportedGraphError(f"the result of {node.target} has no known type")
            self.meaning[node] = results if unpacks else results[0]
            self.nodes[Op(node.target, args, kwargs, results, unpacks, origin)] = node

    def _follows_from_sizes(self, number: Any, node: fx.Node) -> bool:
        if not isinstance(number, SYMBOLIC_NUMBERS):
            return node.target is not torch.ops.aten._local_scalar_dense.default
        return symbols_in([self.expression(number)]) <= self.known

    def _resolve(self, nest: Any) -> Any:
        return map_leaves(nest, lambda leaf: self.meaning[leaf] if isinstance(leaf, fx.Node) else self.expression(leaf))
