"""Writing new ops as ordinary PyTorch code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import sympy
import torch

from lowtide.compat.schemas import OpOverload
from lowtide.compat.symbolic import Scope
from lowtide.graph.from_fx import Reader
from lowtide.graph.ir import NOWHERE, Op, Origin, Value, call, leaves, map_leaves, substitute
from lowtide.graph.sizes import is_symbolic, same_shape, text_of

aten = torch.ops.aten

_KNOWN_BY_TEXT = (Value, sympy.Basic, int, float, str, type(None), torch.dtype, torch.device, OpOverload)


class Builder:
    """Collects ops in `ops`. Every builder of one plan shares a scope, which records what they assumed of sizes."""

    def __init__(self, scope: Scope, origin: Origin = NOWHERE) -> None:
        self.scope, self.origin = scope, origin
        self.ops: list[Op] = []

    def trace(self, function: Callable[..., Any], *args: Any, decompositions: Mapping[Any, Any] | None = None) -> Any:
        """Emit the ATen calls of `function(*args)`, where values arrive as tensors and sizes as numbers.

        Candidates and layers ask for the same traces. Those of a function that closes over nothing are remembered.
        """
        if not _is_closed(function) or not all(isinstance(leaf, _KNOWN_BY_TEXT) for leaf in leaves(args)):
            return self._traced(function, args, decompositions)
        values = [*dict.fromkeys(leaf for leaf in leaves(args) if isinstance(leaf, Value))]
        types = [(value.shape, value.stride, value.dtype, value.device) for value in values]
        spelled = map_leaves(args, lambda x: values.index(x) if isinstance(x, Value) else (type(x), text_of(x)))
        code = (function.__code__, function.__module__) if isinstance(function, FunctionType) else function
        key = code, repr(spelled), *types, *(decompositions or {}).items()
        if key not in self.scope.traces:
            template, stand_ins = Builder(self.scope), {value: value.like() for value in values}
            results = template._traced(function, substitute(args, stand_ins), decompositions)
            self.scope.traces[key] = [*stand_ins.values()], results, template.ops
        given, results, ops = self.scope.traces[key]
        renamed = dict(zip(given, values, strict=True))
        for op in ops:
            self.ops.append(op.copied(renamed).but(origin=self.origin))
            for made in self.ops[-1].values:
                made.origin = self.origin
        return substitute(results, renamed)

    def _traced(self, function: Callable[..., Any], args: Any, decompositions: Mapping[Any, Any] | None) -> Any:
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


def _is_closed(function: Any) -> bool:
    """Whether its code is all that it depends on."""
    if isinstance(function, FunctionType):
        return not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    return isinstance(function, BuiltinFunctionType)


def laid_out(tensor: torch.Tensor, layout: tuple[int, ...]) -> torch.Tensor:
    """A dense copy whose dimensions, outermost first, lie in the order `layout`."""
    copy = tensor.permute(layout).clone(memory_format=torch.contiguous_format)
    return copy.permute([layout.index(dim) for dim in range(len(layout))])
