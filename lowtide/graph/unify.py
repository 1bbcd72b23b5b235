"""One spelling for each size, so that passes can compare symbolic sizes with `==` as they do numbers.

torch gives the tokens, the mask and the labels symbols of their own, and keeps `s0*s1 == s2*s3` as a guard beside the
graph. Here two sizes that meet in an op, and are equal in this call, get the same formula. Each such step is a
condition of the plan, so a coincidence costs another plan and never a wrong result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import sympy

from lowtide.compat.size_functions import Max, Min
from lowtide.graph.ir import Graph, Op, Value, map_leaves
from lowtide.graph.kinds import RESHAPES, factors, is_pointwise, is_product
from lowtide.graph.ops import info
from lowtide.graph.simplify import simplified
from lowtide.graph.sizes import Size, Sizes, concrete, evaluate, is_symbolic, normal, symbols_in


def unified(graph: Graph) -> tuple[Graph, list[Any]]:
    """The graph with its sizes respelled, and what must hold of the symbols for it to mean the same."""
    if not graph.sizes:
        return graph, []
    spelling = _Spelling(graph.sizes)
    values = (*graph.inputs, *graph.producer)
    for size in dict.fromkeys(size for value in values for size in (*value.shape, *value.stride)):
        spelling.resolve_extremes(size)
    pairs = [*_like_inputs(graph), *(pair for op in graph.ops for pair in _meeting_in(op))]
    for a, b in dict.fromkeys(pairs):
        spelling.equate(a, b)
    return simplified(_respelled(graph, spelling)), spelling.conditions


def _like_inputs(graph: Graph) -> Iterator[tuple[Size, Size]]:
    """Equal mini-batches never meet in an op, yet their peaks fall only together."""
    shapes = defaultdict(list)
    for value in graph.inputs:
        if symbols_in(value.shape):
            shapes[concrete(value.shape, graph.sizes)].append(value.shape)
    for first, *others in shapes.values():
        yield from (pair for other in others for pair in zip(first, other, strict=True) if all(map(is_symbolic, pair)))


def _meeting_in(op: Op) -> Iterator[tuple[Size, Size]]:
    if op.target in RESHAPES:
        yield op.args[0].numel, op.result.numel
    elif is_product(op):
        left, right = factors(op)
        yield left.shape[-1], right.shape[-2]
        yield from zip(left.shape[:-2], right.shape[:-2], strict=True)
    elif op.values and (is_pointwise(op) or info(op).aligned):
        shape = op.result.shape
        along = op.named["dim"] % len(shape) - len(shape) if info(op).aligned and shape else None
        for value in op.operands:
            yield from (
                (shape[dim], value.shape[dim]) for dim in range(-min(value.rank, len(shape)), 0) if dim != along
            )


class _Spelling:
    """Substitutions, each of which is true of `sizes`, in the order that they apply."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.conditions: list[Any] = []
        self._substitutions: list[dict[Any, Any]] = []
        self._spelled: dict[Any, Size] = {}

    def of(self, leaf: Any) -> Any:
        if not is_symbolic(leaf):
            return leaf
        if leaf not in self._spelled:
            size = normal(leaf)
            for substitution in self._substitutions:
                size = normal(sympy.sympify(size.xreplace(substitution))) if is_symbolic(size) else size
            self._spelled[leaf] = size if symbols_in([size]) else evaluate(leaf, self.sizes)
        return self._spelled[leaf]

    def resolve_extremes(self, size: Size) -> None:
        """`Max(1, s - 1)` is `s - 1`, and `Min(s, 512)` is whichever is less in this call."""
        while is_symbolic(spelled := self.of(size)) and (extremes := spelled.atoms(Max, Min)):
            extreme = min(extremes, key=sympy.default_sort_key)
            winners = [arg for arg in extreme.args if self._value(arg) == self._value(extreme)]
            self._substitute(extreme, max(winners, key=lambda arg: len(arg.free_symbols)))

    def equate(self, a: Size, b: Size) -> None:
        if a == b or self._value(a) != self._value(b):
            return
        while is_symbolic(difference := normal(self.of(a) - self.of(b))):
            _, parts = sympy.factor_list(difference)
            zero = next(part for part, _ in parts if self._value(part) == 0)
            if self._solve(zero) or not (self._merge_equal_symbols(zero) or self._fix_smallest_symbol(zero)):
                return

    def _solve(self, zero: Any) -> bool:
        """Eliminate a term that stands alone. `t = u + 1` is better than `u = t - 1`, whose sign sympy cannot tell."""
        unknowns = sympy.Poly(zero).gens
        solutions = [(x, normal(x - sign * zero)) for x in unknowns for sign in (1, -1)]
        solutions = [(x, y) for x, y in solutions if sympy.Poly(y, *unknowns).degree(x) <= 0]
        if solutions:
            unknown, solution = max(solutions, key=lambda each: bool(sympy.sympify(each[1]).is_positive))
            # In `t = 4 * (t // 4)`, the division keeps its `t`.
            self._substitute(unknown, solution, keeping=[x for x in unknowns if x != unknown])
        return bool(solutions)

    def _merge_equal_symbols(self, zero: Any) -> bool:
        terms = [sorted(term.free_symbols, key=str) for term in sympy.Add.make_args(zero)]
        for first, second in combinations(terms, 2):
            for a, b in ((a, b) for a in first for b in second if a not in second and b not in first):
                if self.sizes[a] == self.sizes[b]:
                    self._substitute(b, a)
                    return True
        return False

    def _fix_smallest_symbol(self, zero: Any) -> bool:
        """As in `b * t = 512`. The smallest is the batch, which takes few values, and each gets a plan."""
        if not zero.is_polynomial():
            return False
        symbol = min(zero.free_symbols, key=lambda symbol: (self.sizes[symbol], symbol.name))
        self._substitute(symbol, self.sizes[symbol])
        return True

    def _substitute(self, old: Any, new: Size, keeping: Any = ()) -> None:
        self.conditions.append(sympy.Eq(old, new, evaluate=False))
        self._substitutions.append({**{each: each for each in keeping}, old: sympy.sympify(new)})
        self._spelled.clear()

    def _value(self, size: Size) -> int:
        return evaluate(size, self.sizes)


def _respelled(graph: Graph, spelling: _Spelling) -> Graph:
    renamed = {
        value: value.like(shape=map_leaves(value.shape, spelling.of), stride=map_leaves(value.stride, spelling.of))
        for value in (*graph.inputs, *graph.producer)
    }

    def changed(nest: Any) -> Any:
        return map_leaves(nest, lambda leaf: renamed[leaf] if isinstance(leaf, Value) else spelling.of(leaf))

    ops = [op.but(args=changed(op.args), kwargs=changed(op.kwargs), results=changed(op.results)) for op in graph.ops]
    return graph.but(inputs=changed(graph.inputs), ops=ops, outputs=changed(graph.outputs))
