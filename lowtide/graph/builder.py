"""Writing new ops as ordinary PyTorch code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.from_fx import Reader
from lowtide.graph.ir import NOWHERE, Op, Origin, Value, call, leaves, map_leaves, substitute
from lowtide.graph.sizes import is_symbolic, same_shape

aten = torch.ops.aten


class Builder:
    """Collects ops in `ops`. Every builder of one plan shares a scope, which records what they assumed of sizes."""

    def __init__(self, scope: Scope, origin: Origin = NOWHERE) -> None:
        self.scope, self.origin = scope, origin
        self.ops: list[Op] = []

    def trace(self, function: Callable[..., Any], *args: Any, decompositions: Mapping[Any, Any] | None = None) -> Any:
        """Emit the ATen calls of `function(*args)`, where values arrive as tensors and sizes as numbers."""
        dynamic = [leaf for leaf in leaves(args) if isinstance(leaf, Value) or is_symbolic(leaf)]
        inputs = [*dict.fromkeys([*self.scope.sizes, *dynamic])]

        def flat(*examples: Any) -> Any:
            given = dict(zip(inputs, examples, strict=True))
            return function(*map_leaves(args, lambda x: given[x] if isinstance(x, Value) or is_symbolic(x) else x))

        module = self.scope.trace(flat, [self._example(leaf) for leaf in inputs], decompositions)
        reader = Reader(module, set(self.scope.sizes), self.scope.expression, lambda node: self.origin)
        ops, outputs = reader.read(inputs)
        self.ops += ops
        return outputs

    def trace_once(self, key: Hashable, value: Value, function: Callable[..., Any], *args: Any) -> Value:
        """`trace(function, value, *args)`, remembered for each `key` and type of value, since layers repeat."""
        key = key, value.shape, value.stride, value.dtype, value.device
        if key not in self.scope.traces:
            template, stand_in = Builder(self.scope), value.like()
            self.scope.traces[key] = stand_in, template.trace(function, stand_in, *args), template.ops
        stand_in, result, ops = self.scope.traces[key]
        renamed = {stand_in: value}
        for op in ops:
            self.ops.append(op.copied(renamed).but(origin=self.origin))
            for made in self.ops[-1].values:
                made.origin = self.origin
        return renamed[result]

    def emit(self, target: Any, *args: Any, result: Value, **kwargs: Any) -> Value:
        """Emit one op whose result's type is known, which is much quicker than tracing."""
        self.ops.append(call(target, *args, result=result, **kwargs))
        return result

    def define(self, old: Value, new: Value) -> None:
        """Make the emitted ops define `old`, with the contents of `new` and its own strides."""
        if not same_shape(old.shape, new.shape) or old.dtype != new.dtype:
            raise TypeError(f"{new.describe()} cannot stand for {old.describe()}")
        if not new.has_strides(old.stride) and old.is_dense(self.scope.sizes):
            new = self.trace(laid_out, new, old.layout(self.scope.sizes))
        if any(new in op.values for op in self.ops):
            renamed = {new: old}
            self.ops = [
                op.but(results=substitute(op.results, renamed)) if new in op.values else op.reading(renamed)
                for op in self.ops
            ]
        else:
            self.emit(aten.alias.default, new, result=old)

    def _example(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return self.scope.tensor(leaf.shape, leaf.stride, leaf.dtype, leaf.device)
        return self.scope.number(leaf)


def laid_out(tensor: torch.Tensor, layout: tuple[int, ...]) -> torch.Tensor:
    """A dense copy whose dimensions, outermost first, lie in the order `layout`."""
    copy = tensor.permute(layout).clone(memory_format=torch.contiguous_format)
    return copy.permute([layout.index(dim) for dim in range(len(layout))])
