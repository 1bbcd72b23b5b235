"""Sizes: plain ints, or sympy expressions over the symbols of a graph with changing shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

from lowtide.compat.symbolic import python_source

Size: TypeAlias = Any  # int | sympy.Expr, and sympy has no types
Shape: TypeAlias = tuple[Size, ...]
Sizes: TypeAlias = Mapping[sympy.Symbol, int]


def is_symbolic(leaf: object) -> bool:
    return isinstance(leaf, sympy.Basic)


def plain(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def text_of(leaf: object) -> str:
    """`repr`, which sympy is slow at."""
    return _text(leaf) if isinstance(leaf, sympy.Basic) else repr(leaf)


def evaluate(size: Size, sizes: Sizes) -> Any:
    return size if type(size) is int else _compiled(size)(sizes)


def concrete(shape: Iterable[Size], sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def product(shape: Iterable[Size]) -> Size:
    return plain(math.prod(shape))


def same_size(a: Size, b: Size) -> bool:
    """Whether they are equal for every value of their symbols."""
    return a == b or ((is_symbolic(a) and is_symbolic(b)) and sympy.expand(a - b) == 0)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def symbols_in(leaves: Iterable[object]) -> set[sympy.Symbol]:
    return {symbol for leaf in leaves if isinstance(leaf, sympy.Basic) for symbol in leaf.free_symbols}


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides of a tensor without gaps whose dimensions, outermost first, lie in `order`."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = plain(step * (shape[dim] or 1))
    return tuple(strides)


_text = lru_cache(maxsize=4096)(repr)


@lru_cache(maxsize=4096)
def _compiled(expression: sympy.Basic) -> Callable[[Sizes], Any]:
    symbols = {symbol.name: symbol for symbol in expression.free_symbols}
    source, names = python_source(expression)
    formula = eval(f"lambda {', '.join(symbols)}: {source}", names)
    return lambda sizes: formula(*[sizes[symbol] for symbol in symbols.values()])
