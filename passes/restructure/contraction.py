"""Computes a form two factors at a time, in the order that needs the least memory."""

from __future__ import annotations

import math
import string
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Value
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.passes.restructure.forms import Index, Product

# A float32 sum of more terms than this, taken in one chain, is off by more than one rounding.
_LONG_SUM = 64


class Order(NamedTuple):
    """`largest` counts the elements of the largest product. `tree` is a factor's number, or a pair of trees."""

    largest: int
    work: int
    tree: Any


def best_order(form: Product, sizes: Sizes) -> Order:
    @cache
    def best(group: tuple[int, ...]) -> Order:
        if len(group) == 1:
            return Order(0, 0, group[0])
        orders, made = [], _count(_left_of(form, group), sizes)
        for second in (each for size in range(1, len(group)) for each in combinations(group[1:], size)):
            first = tuple(number for number in group if number not in second)
            one, other = best(first), best(second)
            work = _count({*_left_of(form, first), *_left_of(form, second)}, sizes)
            orders.append(
                Order(max(made, one.largest, other.largest), work + one.work + other.work, (one.tree, other.tree))
            )
        return min(orders, key=lambda order: order[:2])

    return best(tuple(range(len(form.factors))))


def _count(indices: Iterable[Index], sizes: Sizes) -> int:
    return math.prod(evaluate(index.size, sizes) for index in indices)


def _left_of(form: Product, group: Sequence[int]) -> list[Index]:
    """The indices of these factors that cannot be summed yet."""
    others = [index for number, factor in enumerate(form.factors) if number not in group for index in factor.indices]
    own = {index for number in group for index in form.factors[number].indices}
    return [index for index in dict.fromkeys((*form.kept, *others)) if index in own]


def emit(builder: Builder, form: Product, dtype: torch.dtype, long_sums: torch.dtype) -> Value:
    """The products are made in `dtype`, and so is the result, which may be a view.

    Many results share an inner product's error, so it does not average out. Its long sums are taken in `long_sums`.
    """
    letters, sizes = dict(zip(form.read, string.ascii_letters, strict=False)), builder.scope.sizes

    def spelled(indices: Iterable[Index]) -> str:
        return "".join(letters[index] for index in indices)

    def compute(factors: list[tuple[Tensor, Any, list[int]]], expanded: list[int], shape: list[int]) -> Tensor:
        def product(tree: Any) -> tuple[Tensor, tuple[int, ...], list[Index]]:
            if isinstance(tree, int):
                tensor, windows, unmerged = factors[tree]
                for whole, *window in windows:
                    tensor = tensor.reshape(whole).narrow(*window)
                own, left, tensor = form.factors[tree].indices, _left_of(form, [tree]), tensor.reshape(unmerged)
                if alone := [dim for dim, index in enumerate(own) if index not in left]:
                    tensor = tensor.sum(alone, dtype=torch.promote_types(tensor.dtype, torch.float32))
                return tensor.to(dtype), (tree,), [index for index in own if index in left]
            (one, first, of_one), (other, second, of_other) = map(product, tree)
            left = _left_of(form, group := first + second)
            is_shared = len(group) < len(factors) and _count(set(of_one).difference(left), sizes) > _LONG_SUM
            pair = (each.to(long_sums if is_shared else dtype) for each in (one, other))
            return torch.einsum(f"{spelled(of_one)},{spelled(of_other)}->{spelled(left)}", *pair).to(dtype), group, left

        result, _, indices = product(best_order(form, sizes).tree)
        result = result.permute([indices.index(index) for index in form.kept if index in indices])
        result = result if form.scale == 1 else result * form.scale
        spread = tuple(slice(None) if index in indices else None for index in form.kept)
        return result[spread].expand(expanded).reshape(shape)

    given = [(each.value, each.windows, [index.size for index in each.indices]) for each in form.factors]
    return builder.trace(compute, given, [index.size for index in form.kept], list(form.shape))
