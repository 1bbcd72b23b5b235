"""The least and the greatest element of a tensor of indices, as far as they follow from sizes alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy
import torch

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS
from lowtide.graph.sizes import Size

# Each element of the first result is an element of the first operand.
_REARRANGING = {"clone", "repeat", "flip", "gather", "index", "index_select", "sort", "topk", "max", "min"}
# The last result holds positions along `dim`.
_LOCATING = {"argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "mode", "cummax", "cummin"}
_LONGEST_CHAIN = 32


class _Bounds(NamedTuple):
    low: Any
    high: Any


_UNKNOWN = _Bounds(-sympy.oo, sympy.oo)


def is_surely_within(graph: Graph, indices: Value, start: Size, stop: Size) -> bool:
    low, high = _Analysis(graph).of(indices, _LONGEST_CHAIN)
    return bool(sympy.sympify(low - start).is_nonnegative and sympy.sympify(stop - 1 - high).is_nonnegative)


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.known: dict[Value, _Bounds] = {}

    def of(self, operand: Any, depth: int) -> _Bounds:
        if not isinstance(operand, Value):
            return _Bounds(number := sympy.sympify(int(operand) if isinstance(operand, bool) else operand), number)
        if operand.dtype is torch.bool:
            return _Bounds(sympy.S.Zero, sympy.S.One)
        op = self.graph.producer.get(operand)
        if op is None or not depth or operand.dtype is not torch.int64 or op.writes:  # narrower types may wrap around
            return _UNKNOWN
        if operand not in self.known:
            self.known[operand] = _Bounds(*map(sympy.sympify, self._result(op, operand, depth - 1)))
        return self.known[operand]

    def _result(self, op: Op, value: Value, depth: int) -> tuple[Any, Any]:
        named = op.named
        if op.name in _LOCATING and value is op.results[-1] and (op.unpacks or op.name.startswith("arg")):
            source = named["self"]
            return 0, (source.shape[named["dim"]] if named["dim"] is not None and source.rank else source.numel) - 1
        if op.name in ("iota", "arange") and not op.operands:
            first, step = named.get("start", 0), named.get("step", 1)
            last = first + step * (value.numel - 1)
            return (
                (first, last) if sympy.sympify(step).is_positive else (sympy.Min(first, last), sympy.Max(first, last))
            )
        if op.name == "checked_labels":  # an ignored label is replaced before it is used
            return 0, named["classes"] - 1
        if op.name in ("full", "scalar_tensor"):
            return self.of(named.get("fill_value", named.get("s")), depth)
        is_same = op.is_view and op.name != "as_strided" and op.args[0].dtype is value.dtype
        if is_same or op.target in CASTS or (op.name in _REARRANGING and "other" not in named):
            return self.of(op.args[0], depth)
        if op.name in ("where", "cat"):
            parts = [self.of(each, depth) for each in (op.args[1:] if op.name == "where" else op.args[0])]
            return sympy.Min(*(each.low for each in parts)), sympy.Max(*(each.high for each in parts))
        if "other" in named and "self" in named and named.get("alpha", 1) == 1:
            return _arithmetic(op.name, self.of(named["self"], depth), self.of(named["other"], depth))
        return _UNKNOWN


def _arithmetic(name: str, left: _Bounds, right: _Bounds) -> tuple[Any, Any]:
    if name == "add":
        return left.low + right.low, left.high + right.high
    if name == "sub":
        return left.low - right.high, left.high - right.low
    if name == "rsub":
        return _arithmetic("sub", right, left)
    if name == "remainder" and right.low.is_positive:
        return 0, right.high - 1
    if not (left.low.is_nonnegative and right.low.is_positive and left.high.is_finite and right.high.is_finite):
        return _UNKNOWN
    if name == "mul":
        return left.low * right.low, left.high * right.high
    if name in ("div", "floor_divide"):
        return 0, sympy.floor(left.high / right.low)
    return (0, right.high - 1) if name == "fmod" else _UNKNOWN
