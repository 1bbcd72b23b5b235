"""The value of one element of a tensor that is made from positions alone, as a formula in its indices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, RESHAPES
from lowtide.graph.sizes import Size, same_size

Index = Sequence[Size]

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_SAME = ("alias", "detach", "clone", "expand", "lift_fresh_copy")


class UnknownError(Exception):
    """The element depends on data, or on a case that its indices leave open."""


class Elements:
    """`limits` has an upper bound for each symbol of the indices, none of which is negative. A truth is 1 or 0."""

    def __init__(self, graph: Graph, limits: Mapping[sympy.Symbol, Size]) -> None:
        self.graph, self.limits = graph, limits

    def at(self, value: Any, index: Index) -> Any:
        """`value` is a tensor or a number, and is broadcast to `index`."""
        if not isinstance(value, Value):
            return sympy.sympify(int(value) if isinstance(value, bool) else value)
        if (op := self.graph.producer.get(value)) is None or self.graph.root(value) in self.graph.written:
            raise UnknownError
        index = [0 if size == 1 else at for size, at in zip(value.shape, index[len(index) - value.rank :], strict=True)]
        if op.name in _SAME:
            return self.at(op.args[0], index)
        if op.target in RESHAPES or op.name in ("unsqueeze", "squeeze"):
            return self._reshaped(op, index)
        if op.name in _ARITHMETIC and op.named.get("alpha", 1) == 1 and value.dtype is torch.int64:
            return _ARITHMETIC[op.name](*(self.at(operand, index) for operand in op.args[:2]))
        rule: Callable[[Op, Index], Any] | None = getattr(self, f"_{'cast' if op.target in CASTS else op.name}", None)
        if rule is None or len(op.values) > 1:
            raise UnknownError
        return rule(op, index)

    def _is_negative(self, formula: Any) -> bool:
        """Decided for an affine formula by its extremes."""
        terms = sympy.expand(formula).as_coefficients_dict()
        if not all(term in self.limits or not term.has(*self.limits) for term in terms):
            raise UnknownError

        def extreme(sign: int) -> Any:
            return formula.subs({x: limit if sign * terms.get(x, 0) > 0 else 0 for x, limit in self.limits.items()})

        if extreme(1).is_negative or extreme(-1).is_nonnegative:
            return bool(extreme(1).is_negative)
        raise UnknownError

    def _is_true(self, formula: Any) -> bool:
        return bool(formula != 0) if formula.is_number else self._is_negative(formula) or self._is_negative(-formula)

    def _difference(self, op: Op, index: Index) -> Any:
        return self.at(op.args[0], index) - self.at(op.args[1], index)

    # One method for each op, by its name.

    def _iota(self, op: Op, index: Index) -> Any:
        return sympy.sympify(op.named["start"] + op.named["step"] * index[0])

    def _arange(self, op: Op, index: Index) -> Any:
        if op.result.dtype is not torch.int64 or op.operands:
            raise UnknownError
        return sympy.sympify(op.named.get("start", 0) + op.named.get("step", 1) * index[0])

    def _full(self, op: Op, _: Index) -> Any:
        return self._converted(self.at(op.named.get("fill_value", op.named.get("s")), ()), op.result)

    _scalar_tensor = _full

    def _ones(self, *_: Any) -> Any:
        return sympy.S.One

    def _zeros(self, *_: Any) -> Any:
        return sympy.S.Zero

    def _cast(self, op: Op, index: Index) -> Any:
        return self._converted(self.at(op.args[0], index), op.result)

    def _converted(self, formula: Any, result: Value) -> Any:
        """Floats are followed only as the constants that a mask is made of."""
        if result.dtype is torch.bool:
            return sympy.Integer(self._is_true(formula))
        if formula in (0, 1) or (
            formula.is_number if result.is_floating else result.dtype is torch.int64 and formula.is_integer
        ):
            return formula
        raise UnknownError

    def _lt(self, op: Op, index: Index) -> Any:
        return sympy.Integer(self._is_negative(self._difference(op, index)))

    def _gt(self, op: Op, index: Index) -> Any:
        return sympy.Integer(self._is_negative(-self._difference(op, index)))

    def _le(self, op: Op, index: Index) -> Any:
        return 1 - self._gt(op, index)

    def _ge(self, op: Op, index: Index) -> Any:
        return 1 - self._lt(op, index)

    def _ne(self, op: Op, index: Index) -> Any:
        return sympy.Integer(self._is_true(self._difference(op, index)))

    def _eq(self, op: Op, index: Index) -> Any:
        return 1 - self._ne(op, index)

    def _truths(self, op: Op, index: Index) -> list[bool]:
        if op.result.dtype is not torch.bool:
            raise UnknownError
        return [self._is_true(self.at(operand, index)) for operand in op.args]

    def _bitwise_and(self, op: Op, index: Index) -> Any:
        return sympy.Integer(all(self._truths(op, index)))

    def _bitwise_or(self, op: Op, index: Index) -> Any:
        return sympy.Integer(any(self._truths(op, index)))

    def _bitwise_not(self, op: Op, index: Index) -> Any:
        return 1 - self._bitwise_or(op, index)

    _logical_and, _logical_or, _logical_not = _bitwise_and, _bitwise_or, _bitwise_not

    def _where(self, op: Op, index: Index) -> Any:
        return self.at(op.args[1 if self._is_true(self.at(op.args[0], index)) else 2], index)

    def _masked_fill(self, op: Op, index: Index) -> Any:
        return self.at(op.args[2 if self._is_true(self.at(op.args[1], index)) else 0], index)

    def _tril(self, op: Op, index: Index) -> Any:
        is_above = self._is_negative(sympy.sympify(index[-2] + op.named["diagonal"] - index[-1]))
        return sympy.S.Zero if is_above else self.at(op.args[0], index)

    def _triu(self, op: Op, index: Index) -> Any:
        is_below = self._is_negative(sympy.sympify(index[-1] - op.named["diagonal"] - index[-2]))
        return sympy.S.Zero if is_below else self.at(op.args[0], index)

    def _reshaped(self, op: Op, index: Index) -> Any:
        source = op.args[0]
        kept = [(size, at) for size, at in zip(op.result.shape, index, strict=True) if size != 1]
        if [size for size, _ in kept] != [
            size for size in source.shape if size != 1
        ] or source.dtype != op.result.dtype:
            raise UnknownError
        remaining = (at for _, at in kept)
        return self.at(source, [0 if size == 1 else next(remaining) for size in source.shape])

    def _permute(self, op: Op, index: Index) -> Any:
        order = [dim % len(index) for dim in op.args[1]]
        return self.at(op.args[0], [index[order.index(dim)] for dim in range(len(index))])

    def _slice(self, op: Op, index: Index) -> Any:
        source, dim, start = op.args[0], op.named["dim"] % len(index), op.named["start"] or 0
        if isinstance(start, Value) or not sympy.sympify(start).is_nonnegative:
            raise UnknownError
        maker = self.graph.producer.get(source)
        if maker and maker.name == "constant_pad_nd" and start == 0 and maker.args[0].shape == op.result.shape:
            # A CUDA kernel's mask is padded at the end of each row, and cut back.
            source = maker.args[0] if not any(maker.args[1][::2]) else source
        return self.at(source, _with(index, dim, start + op.named["step"] * index[dim]))

    def _index(self, op: Op, index: Index) -> Any:
        source, indices = op.args
        if len(indices) != source.rank or any(each is None or each.dtype is torch.bool for each in indices):
            raise UnknownError
        picked = [self.at(each, index) for each in indices]
        if any(map(self._is_negative, picked)):
            raise UnknownError
        return self.at(source, picked)

    def _along(self, source: Value, index: Index, dim: int) -> tuple[Any, sympy.Symbol]:
        """The formula for any element along `dim`, and the symbol of its place."""
        place = sympy.Dummy(integer=True, nonnegative=True)
        return Elements(self.graph, {**self.limits, place: source.shape[dim] - 1}).at(
            source, _with(index, dim, place)
        ), place

    def _cumsum(self, op: Op, index: Index) -> Any:
        dim = op.named["dim"] % len(index)
        step, place = self._along(op.args[0], index, dim)
        if step.has(place) or op.result.dtype is not torch.int64:
            raise UnknownError
        return step * (index[dim] + 1)

    def _cat(self, op: Op, index: Index) -> Any:
        """Known if one formula covers all the pieces, as when `diff` puts the position before the first in front."""
        dim, pieces = op.named["dim"] % len(index), op.args[0]
        starts = [sum(piece.shape[dim] for piece in pieces[:number]) for number in range(len(pieces))]
        found = [(*self._along(piece, index, dim), start) for piece, start in zip(pieces, starts, strict=True)]
        formula, place, offset = next((each for each in found if each[0].has(each[1])), found[0])
        for piece, (other, own, start) in zip(pieces, found, strict=True):
            if not same_size(formula.subs(place, start - offset + (0 if piece.shape[dim] == 1 else own)), other):
                raise UnknownError
        return formula.subs(place, index[dim] - offset)


def _with(index: Index, dim: int, at: Size) -> Index:
    return [*index[:dim], at, *index[dim + 1 :]]
