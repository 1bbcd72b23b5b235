"""Tensors written as einsums of smaller ones, and what each op does to such a form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import PRODUCTS, PRODUCTS_WITH_BIAS, RESHAPES, factors, is_reshape, reduced_dims
from lowtide.graph.ops import info
from lowtide.graph.sizes import Shape, Size, product, quotient, same_size

aten = torch.ops.aten

_MOST_FACTORS = 7


@dataclass(frozen=True, eq=False)
class Index:
    size: Size


Indices = tuple[Index, ...]


class Factor(NamedTuple):
    """`value`, reshaped to its `indices`. Before that, each of `windows` is a shape and a `narrow` on that shape."""

    value: Value
    indices: Indices
    windows: tuple[tuple[Shape, int, Size, Size], ...] = ()


@dataclass(frozen=True)
class Product:
    """Each dimension runs over some indices. One that no dimension has is summed, and one that no factor has repeats.

    `is_summed` says that an op other than a matmul did a sum, which in eager is more accurate.
    """

    factors: tuple[Factor, ...]
    dims: tuple[Indices, ...]
    scale: float = 1
    is_summed: bool = False

    @classmethod
    def of(cls, value: Value) -> Product:
        dims = _new_dims(value.shape)
        return cls((Factor(value, _flat(dims)),), dims)

    @property
    def shape(self) -> Shape:
        return tuple(product(index.size for index in dim) for dim in self.dims)

    @property
    def kept(self) -> Indices:
        return _flat(self.dims)

    @property
    def read(self) -> Indices:
        return tuple(dict.fromkeys(_flat(factor.indices for factor in self.factors)))

    def with_indices(self, parts: Mapping[Index, Indices]) -> Product:
        def divided(indices: Indices) -> Indices:
            return _flat(parts.get(index, (index,)) for index in indices)

        changed = tuple(factor._replace(indices=divided(factor.indices)) for factor in self.factors)
        return replace(self, factors=changed, dims=tuple(map(divided, self.dims)))


@dataclass(frozen=True)
class Blocks:
    """Products that are joined along `dim`, or without one, added."""

    products: tuple[Product, ...]
    dim: int | None


Form = Product | Blocks


class NoForm(Exception):
    """The op's result cannot be written as a form."""


def form_of(op: Op, known: Mapping[Value, Form]) -> Form:
    """An operand that is not `known` is a factor. A matmul's bias is left out."""

    def operand(value: Value) -> Form:
        return known.get(value) or Product.of(value)

    if op.target in PRODUCTS or (op.target in PRODUCTS_WITH_BIAS and op.named["beta"] == op.named["alpha"] == 1):
        left, right = map(operand, factors(op))
        return _matmul_of_forms(left, right, op.result.rank)
    if op.target is aten.cat.default and all(value.rank == op.result.rank for value in op.args[0]):
        return Blocks(tuple(_single(operand(value)) for value in op.args[0]), op.named["dim"] % op.result.rank)
    if op.target is aten.mul.Tensor and all(isinstance(each, Value) for each in op.args):
        return _times(*(_single(operand(value)) for value in op.args))
    if len(op.operands) != 1 or op.args[0] is not op.operands[0]:
        raise NoForm
    if isinstance(form := operand(op.args[0]), Blocks):
        return _changed_blocks(op, form)
    return _changed(op, form, op.result.shape)


def _changed(op: Op, form: Product, shape: Shape) -> Product:
    if is_reshape(op):
        own, new = _in_common(form.kept, _flat(dims := _new_dims(shape)))
        return replace(form.with_indices(own), dims=tuple(_flat(new[index] for index in dim) for dim in dims))
    if order := _order_of(op):
        return replace(form, dims=tuple(form.dims[dim] for dim in order))
    if op.name in ("clone", "alias"):
        return form
    if op.name in ("expand", "repeat"):
        old = replace(form, dims=((),) * (len(shape) - len(form.dims)) + form.dims)
        copies = _new_dims(
            op.args[1] if op.name == "repeat" else [1 if x else n for x, n in zip(old.dims, shape, strict=True)]
        )
        return replace(form, dims=tuple(outer + inner for outer, inner in zip(copies, old.dims, strict=True)))
    if op.name in ("mul", "div") and type(op.args[1]) in (int, float) and op.args[1] and not op.kwargs:
        return replace(form, scale=form.scale * op.args[1] if op.name == "mul" else form.scale / op.args[1])
    if op.name == "sum":
        return replace(_summed(form, reduced_dims(op), op.result.rank == len(form.dims)), is_summed=True)
    if op.target is aten.slice.Tensor and op.named["step"] == 1 and type(start := op.named["start"] or 0) is int:
        return _narrowed(form, dim := op.named["dim"] % len(shape), start, shape[dim])
    raise NoForm


def _changed_blocks(op: Op, form: Blocks) -> Blocks:
    source, shape = op.args[0].shape, op.result.shape
    if form.dim is None or not (op.target in RESHAPES or op.name in ("clone", "alias") or _order_of(op)):
        raise NoForm
    before = product(source[: form.dim]), source[form.dim]
    places = (dim for dim, size in enumerate(shape) if all(map(same_size, before, (product(shape[:dim]), size))))
    if (dim := order.index(form.dim) if (order := _order_of(op)) else next(places, None)) is None:
        raise NoForm
    shapes = [(*shape[:dim], each.shape[form.dim], *shape[dim + 1 :]) for each in form.products]
    return Blocks(tuple(_changed(op, *pair) for pair in zip(form.products, shapes, strict=True)), dim)


def _order_of(op: Op) -> list[int]:
    """Empty unless it permutes dimensions."""
    rule = info(op).split if op.name in ("permute", "t", "transpose") and op.result.rank else None
    return list(signature.results[0]) if rule and (signature := rule(op)) else []  # type: ignore[arg-type]


def _matmul_of_forms(left: Form, right: Form, rank: int) -> Form:
    if isinstance(left, Blocks) and left.dim in (rank - 1, rank - 2):
        other = _single(right)
        if left.dim == rank - 2:
            return Blocks(tuple(_matmul(each, other) for each in left.products), left.dim)
        return Blocks(tuple(map(_matmul, left.products, _cut_like(other, rank - 2, left))), None)
    if isinstance(right, Blocks) and right.dim in (rank - 1, rank - 2):
        other = _single(left)
        if right.dim == rank - 1:
            return Blocks(tuple(_matmul(other, each) for each in right.products), right.dim)
        return Blocks(tuple(map(_matmul, _cut_like(other, rank - 1, right), right.products)), None)
    return _matmul(_single(left), _single(right))


def _cut_like(form: Product, dim: int, blocks: Blocks) -> list[Product]:
    assert blocks.dim is not None
    lengths = [each.shape[blocks.dim] for each in blocks.products]
    return [_narrowed(form, dim, *each) for each in zip(accumulate(lengths, initial=0), lengths, strict=False)]


def _matmul(left: Product, right: Product) -> Product:
    left, right = replace(left, dims=(*left.dims, ())), replace(right, dims=(*right.dims[:-2], (), *right.dims[-2:]))
    return _summed(_times(left, right), [len(left.dims) - 2], keeps_rank=False)


def _times(left: Product, right: Product) -> Product:
    if len(left.factors) + len(right.factors) > _MOST_FACTORS:
        raise NoForm
    right = right.with_indices({index: (Index(index.size),) for index in (*right.kept, *right.read)})
    rank, parts = max(len(left.dims), len(right.dims)), dict[Index, Indices]()
    left, right = (replace(each, dims=((),) * (rank - len(each.dims)) + each.dims) for each in (left, right))
    for pair in filter(all, zip(left.dims, right.dims, strict=True)):
        parts.update(chain.from_iterable(each.items() for each in _in_common(*pair)))
    left, right = left.with_indices(parts), right.with_indices(parts)
    dims = tuple(own or other for own, other in zip(left.dims, right.dims, strict=True))
    return Product(left.factors + right.factors, dims, left.scale * right.scale, left.is_summed or right.is_summed)


def _summed(form: Product, dims: Sequence[int], keeps_rank: bool) -> Product:
    if not set(form.read).issuperset(_flat(form.dims[dim] for dim in dims)):
        raise NoForm
    left = [() if dim in dims else each for dim, each in enumerate(form.dims) if keeps_rank or dim not in dims]
    return replace(form, dims=tuple(left))


def _narrowed(form: Product, dim: int, start: Size, length: Size) -> Product:
    if len(form.dims[dim]) != 1 or (type(start) is int and start < 0):
        raise NoForm
    (whole,), (part,) = form.dims[dim], _new_dims([length])

    def narrowed(factor: Factor) -> Factor:
        window = tuple(index.size for index in factor.indices), factor.indices.index(whole), start, length
        return factor._replace(windows=(*factor.windows, window))

    changed = tuple(narrowed(factor) if whole in factor.indices else factor for factor in form.factors)
    return replace(form, factors=changed).with_indices({whole: part})


def _in_common(first: Indices, second: Indices) -> tuple[dict[Index, Indices], dict[Index, Indices]]:
    """Both run over the same elements. This divides each of their indices into parts that they share."""
    parts: tuple[dict[Index, Indices], ...] = dict.fromkeys(first, ()), dict.fromkeys(second, ())
    pending = [[(index, index.size) for index in reversed(each)] for each in (first, second)]
    while all(pending):
        (_, one), (_, other) = (each[-1] for each in pending)
        shared = Index(one if quotient(other, one) is not None else other)
        for own, waiting in zip(parts, pending, strict=True):
            index, size = waiting.pop()
            if (rest := quotient(size, shared.size)) is None:
                raise NoForm
            own[index] += (shared,)
            waiting += [(index, rest)] * (rest != 1)
    if any(pending):
        raise NoForm
    return parts[0], parts[1]


def _single(form: Form) -> Product:
    if isinstance(form, Blocks):
        raise NoForm
    return form


def _new_dims(shape: Iterable[Size]) -> tuple[Indices, ...]:
    return tuple(() if size == 1 else (Index(size),) for size in shape)


def _flat(groups: Iterable[Indices]) -> Indices:
    return tuple(chain.from_iterable(groups))
