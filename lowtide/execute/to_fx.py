"""Writes a graph as FX. A loop's body becomes a submodule, and a symbolic size arithmetic on the inputs' sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count
from types import FunctionType
from typing import Any

import sympy
import torch
from torch import fx, nn

from lowtide.compat.size_functions import FloorDiv, Max
from lowtide.compat.symbolic import Scope, evaluate_traced
from lowtide.execute import fx_calls, host
from lowtide.execute.failures import RELEASE_GRADIENTS
from lowtide.execute.fx_inputs import InputCheck
from lowtide.execute.intrinsics import add_product
from lowtide.graph.checks import ASSERT, InRange
from lowtide.graph.intrinsics import (
    ADD_PRODUCT,
    CUT,
    Constant,
    Loop,
    LoopResult,
    OnDemand,
    RandomState,
    Replay,
    is_fence,
)
from lowtide.graph.ir import Graph, Intrinsic, Op, Value, map_leaves
from lowtide.graph.kinds import RESHAPES
from lowtide.graph.sizes import Sizes, is_symbolic
from lowtide.graph.tiles import Tiles
from lowtide.graph.transfers import OnHost, Transfer
from lowtide.graph.views import views_for

aten = torch.ops.aten


class PlanModule(fx.GraphModule):
    """It runs without autograd, which cannot follow a plan's writes in place."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return super().__call__(*args, **kwargs)


class Writer:
    """Builds one FX graph. Add its inputs, call `write`, and pass what that gives to `finish`.

    A size is read from the inputs' shapes if `reads_sizes`. Any other becomes a further argument, listed in `extra`.
    """

    def __init__(self, sizes: Sizes, *, reads_sizes: bool = True) -> None:
        self.graph, self.extra = fx.Graph(), list[sympy.Symbol]()
        self._sizes, self._scope, self._reads_sizes = sizes, Scope(sizes), reads_sizes
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[Any, Any] = {}  # for each value and size
        self._inputs: dict[fx.Node, Any] = {}  # what each stands for

    def placeholder(self, name: str, meaning: Any, default: Sequence[Any] = ()) -> fx.Node:
        """`meaning` is a value, a size or a constant."""
        return self._input(self.graph.create_node("placeholder", name, tuple(default)), meaning)

    def argument(self, name: str, meaning: Any) -> fx.Node:
        """A placeholder whose name may be taken. FX makes the names of nodes unique, but not those of arguments."""
        node = self.placeholder(name, meaning)
        node.target = node.name
        return node

    def attribute(self, name: str, tensor: torch.Tensor, value: Value) -> None:
        """An input that the module holds, such as a parameter."""
        self._attributes[name] = tensor
        self._input(self.graph.get_attr(name), value)

    def write(self, graph: Graph) -> Any:
        """Emit the ops in the driver's order, so that the same tensors are live. Gives the outputs, as nodes."""
        defined, state = set(graph.inputs), None
        for op in graph.ops:
            if isinstance(op.target, RandomState):
                state = op
            elif not (op.is_view or is_fence(op) or op.target in (CUT, RELEASE_GRADIENTS)):
                for view in views_for(graph, op.operands, defined):
                    self._emit(view)
                if state and op.is_ordered:
                    args, results = (op.target, op.result.device, *op.args), (state.result, *op.results)
                    op, state = op.but(target=fx_calls.recorded, args=args, results=results, unpacks=True), None
                self._emit(op)
        for view in views_for(graph, graph.returned, defined):
            self._emit(view)
        return self._spelled(graph.outputs)

    def check_inputs(self, graph: Graph, conditions: Sequence[Any], as_traced: Mapping[Value, Value]) -> None:
        """`as_traced` gives an input's type in the symbols of `conditions`, where the graph spells it otherwise."""
        inputs = {node: x for node, x in self._inputs.items() if not isinstance(x, Value) or x.dtype}
        expected = [(node.name, as_traced.get(x, x)) for node, x in inputs.items()]
        written = [index for index, x in enumerate(inputs.values()) if isinstance(x, Value) and x in graph.written]
        name = self._hold("check_inputs", InputCheck(expected, conditions, written))
        with self._after_the_inputs():
            self.graph.call_module(name, tuple(inputs))

    def finish(self, outputs: Any) -> fx.GraphModule:
        self.graph.output(outputs)
        return PlanModule(self._attributes, self.graph)

    def _after_the_inputs(self) -> AbstractContextManager[None]:
        last = next((node for node in reversed(self.graph.nodes) if node in self._inputs), None)
        return self.graph.inserting_after(last) if last else self.graph.inserting_before(None)

    def _input(self, node: fx.Node, meaning: Any) -> fx.Node:
        self._inputs[node] = meaning
        if isinstance(meaning, Value):
            self._bind(meaning, node)
        elif is_symbolic(meaning):
            self._nodes.setdefault(meaning, node)
        return node

    def _emit(self, op: Op) -> None:
        node = self._node_for(op)
        if op.origin.source:
            file, _, line = op.origin.source.rpartition(":")
            node.stack_trace = (
                f'  File "{file}", line {line}, in {op.origin.module or "forward"}\n    {op.origin.code}\n'
            )
        for index, value in enumerate(op.results):
            if value:
                self._bind(value, self._call(operator.getitem, node, index, name=value.name) if op.unpacks else node)

    def _node_for(self, op: Op) -> fx.Node:
        target, args, kwargs = op.target, op.args, dict(op.kwargs)
        if isinstance(target, Constant):
            return self.graph.get_attr(self._hold("constant", target.tensor))
        if isinstance(target, Loop):
            return self._loop(op, target)
        if isinstance(target, OnDemand):
            body, sizes = self._body(target.body)
            like = {field: getattr(op.result, field) for field in ("shape", "stride", "dtype", "device")}
            target, args, kwargs = fx_calls.on_demand, (body, list(args)), {"sizes": sizes, **like}
        elif isinstance(target, Replay):
            target, args = fx_calls.replayed, (op.target.draw, op.target.device, *args)
        elif isinstance(target, InRange):
            target, kwargs = (
                fx_calls.check_range,
                {"noun": op.target.noun, "is_index_error": op.target.error is IndexError},
            )
        elif isinstance(target, Intrinsic):
            target = getattr(host, str(target)) if isinstance(target, (Transfer, OnHost)) else _FUNCTIONS[target]
        elif target in RESHAPES:  # a rewrite may have changed the strides that made a view possible
            target = aten.reshape.default
        if op.is_ordered or op.writes or not op.values or target is fx_calls.recorded:
            _keep_calls_of(target)
        name = op.result.name if op.values and not op.unpacks else None
        return self.graph.create_node("call_function", target, self._spelled(args), self._spelled(kwargs), name)

    def _loop(self, op: Op, loop: Loop) -> fx.Node:
        body, sizes = self._body(loop.body, loop)
        operands, dims = list(op.args), [*loop.dims, *(kind.dim for kind in loop.results)]
        results = [self._allocated(value, kind, op) for value, kind in zip(op.values, loop.results, strict=False)]
        results += [operands.pop()] if loop.done else []
        if isinstance(loop, Tiles):
            _keep_calls_of(fx_calls.for_each_tile)
            grid = list(loop.extents), loop.edges(loop.rows)
            return self._call(fx_calls.for_each_tile, body, operands, results, *grid, sizes)
        if isinstance(loop.extent, int):
            rows = loop.rows_in(loop.extent)
        else:
            rows = Max(loop.rows, FloorDiv(loop.extent + most - 1, most)) if (most := loop.most_shards) else loop.rows
        optional: dict[str, Any] = {name: given for name, given in (("first", loop.done), ("sizes", sizes)) if given}
        optional |= {} if loop.skipped is None else {"skipped": loop.skipped}
        _keep_calls_of(fx_calls.for_each_shard)
        return self._call(
            fx_calls.for_each_shard, body, operands, results, dims=dims, extent=loop.extent, rows=rows, **optional
        )

    def _allocated(self, value: Value, kind: LoopResult, loop: Op) -> fx.Node:
        layout = list(value.shape), list(value.stride)
        if kind.over is not None:
            return self._call(fx_calls.in_memory_of, loop.args[kind.over], *layout)
        empty = self._call(aten.empty_strided.default, *layout, dtype=value.dtype, device=value.device)
        return empty if kind.dim is not None else self._call(aten.fill_.Scalar, empty, kind.start)

    def _body(self, body: Graph, loop: Loop | None = None) -> tuple[fx.Node, list[sympy.Symbol]]:
        """A node for the body's module, and the sizes that it takes last."""
        own = loop.shard_sizes(loop.rows, self._sizes) if loop else {}
        writer = Writer({**self._sizes, **{symbol: max(2, size) for symbol, size in own.items()}}, reads_sizes=False)
        for value in body.inputs:
            writer.argument(value.name, value)
        for symbol in own:
            writer.argument(symbol.name, symbol)
        return self.graph.get_attr(self._hold("body", writer.finish(writer.write(body)))), writer.extra

    def _call(self, target: Any, *args: Any, name: str | None = None, **kwargs: Any) -> fx.Node:
        return self.graph.create_node("call_function", target, self._spelled(args), self._spelled(kwargs), name)

    def _bind(self, value: Value, node: fx.Node) -> None:
        self._nodes[value] = node
        if value.dtype:
            node.meta["val"] = self._scope.tensor(value.shape, value.stride, value.dtype, value.device)

    def _hold(self, kind: str, attribute: Any) -> str:
        name = next(name for number in count() if (name := f"{kind}_{number}") not in self._attributes)
        self._attributes[name] = attribute
        return name

    def _spelled(self, nest: Any) -> Any:
        def spell(leaf: Any) -> Any:
            if isinstance(leaf, nn.Module):  # the body of one of torch's higher-order ops
                return self.graph.get_attr(self._hold("body", leaf))
            return self._nodes[leaf] if isinstance(leaf, Value) else self._size(leaf) if is_symbolic(leaf) else leaf

        return map_leaves(nest, spell)

    def _size(self, size: Any) -> Any:
        if size not in self._nodes and isinstance(size, sympy.Symbol):
            self._nodes[size] = self._symbol(size)
        elif size not in self._nodes:
            tracer = fx.proxy.GraphAppendingTracer(self.graph)
            symbols = {symbol: fx.Proxy(self._size(symbol), tracer) for symbol in sorted(size.free_symbols, key=str)}
            result = evaluate_traced(size, symbols)
            self._nodes[size] = result.node if isinstance(result, fx.Proxy) else result
        return self._nodes[size]

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        tensors = [x for x in self._inputs.values() if isinstance(x, Value) and self._reads_sizes]
        for read, field in ((aten.sym_size.int, "shape"), (aten.sym_stride.int, "stride")):
            for value in (value for value in tensors if symbol in getattr(value, field)):
                # At the start, or this read would keep the input alive.
                with self._after_the_inputs():
                    return self._call(read, value, getattr(value, field).index(symbol), name=symbol.name)
        self.extra.append(symbol)
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            return self.argument(symbol.name, symbol)


_FUNCTIONS: dict[Intrinsic, Callable[..., Any]] = {ADD_PRODUCT: add_product, ASSERT: fx_calls.check}


def _keep_calls_of(target: Any) -> None:
    """FX's dead code elimination reads an op's effects from its schema, but must be told those of a function."""
    if isinstance(target, FunctionType):
        fx.node.has_side_effect(target)
