"""Sizes: plain ints, or sympy expressions over the symbols of a graph with changing shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

from lowtide.compat.size_functions import FloorDiv, Max
from lowtide.compat.symbolic import python_source

Size: TypeAlias = Any  # int | sympy.Expr, and sympy has no types
Shape: TypeAlias = tuple[Size, ...]
Sizes: TypeAlias = Mapping[sympy.Symbol, int]


def is_symbolic(leaf: object) -> bool:
    return isinstance(leaf, sympy.Basic)


def normal(size: Size) -> Size:
    """The one way in which a graph writes it: multiplied out, with no division that leaves no remainder."""
    return _normal(size) if is_symbolic(size) else size


def text_of(leaf: object) -> str:
    """`repr`, which sympy is slow at."""
    return _text(leaf) if isinstance(leaf, sympy.Basic) else repr(leaf)


def evaluate(size: Size, sizes: Sizes) -> Any:
    return size if type(size) is int else _compiled(size)(sizes)


def concrete(shape: Iterable[Size], sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def product(shape: Iterable[Size]) -> Size:
    return normal(math.prod(shape))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division leaves no remainder, whatever the values of their symbols."""
    if divisor == 1:
        return dividend
    if type(dividend) is int and type(divisor) is int:
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    return _exact_quotient(dividend, divisor)


def same_size(a: Size, b: Size) -> bool:
    """Whether they are equal for every value of their symbols."""
    return a == b or normal(a) == normal(b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def symbols_in(leaves: Iterable[object]) -> set[sympy.Symbol]:
    return {symbol for leaf in leaves if isinstance(leaf, sympy.Basic) for symbol in leaf.free_symbols}


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides of a tensor without gaps whose dimensions, outermost first, lie in `order`."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = normal(step * (shape[dim] or 1))
    return tuple(strides)


_text = lru_cache(maxsize=4096)(repr)


@lru_cache(maxsize=4096, typed=True)
def _normal(expression: sympy.Basic) -> Size:
    if not all(getattr(part, "is_integer", False) for part in sympy.preorder_traversal(expression)):
        return expression  # a condition, or arithmetic on floats, which would round otherwise
    size = sympy.expand(expression.replace(FloorDiv, _quotient).replace(Max, _larger))
    return int(size) if size.is_Integer else size


def _quotient(dividend: Size, divisor: Size) -> Size:
    exact = sympy.cancel(dividend / divisor)
    return exact if exact.is_integer else FloorDiv(dividend, divisor)


@lru_cache(maxsize=4096)
def _exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    exact = sympy.cancel(dividend / divisor) if divisor != 0 else sympy.nan
    return normal(exact) if exact.is_integer else None


def _larger(*sizes: Size) -> Size:
    """torch writes a dense stride with `Max(1, size)`, in case the size is 0."""
    return sizes[1] if len(sizes) == 2 and sizes[0] == 1 and sizes[1].is_positive else Max(*sizes)


@lru_cache(maxsize=4096)
def _compiled(expression: sympy.Basic) -> Callable[[Sizes], Any]:
    symbols = {symbol.name: symbol for symbol in expression.free_symbols}
    source, names = python_source(expression)
    formula = eval(f"lambda {', '.join(symbols)}: {source}", names)
    return lambda sizes: formula(*[sizes[symbol] for symbol in symbols.values()])
