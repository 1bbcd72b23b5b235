"""A matrix that is broadcast over a batch is neither copied nor differentiated once per sample.

fold_broadcast:  bmm(x, expand(w))          =  x @ w, with the samples folded into x's rows
fold_gradient:   sum(bmm(a, b), batch dims) =  a @ b, with the samples folded into the contraction
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import factors, is_plain_add, reduced_dims
from lowtide.proposals import Context
from lowtide.rewrites.batched import Matrices, is_cast, multiply, regroups_batch, swaps_last_two, unflattened
from lowtide.rewrites.sites import Replacement, register_rewrite

aten = torch.ops.aten


@register_rewrite(before="contract")
def fold_broadcast(graph: Graph, op: Op, context: Context) -> Replacement | None:
    if op.target not in (aten.bmm.default, aten.baddbmm.default) or op.result.numel == 0:
        return None
    left, right = (unflattened(graph, factor) for factor in factors(op))
    shared = right if right.repeated else left
    if not shared.repeated:
        return None
    builder, result = context.builder(op.origin), op.result
    products = multiply(builder, left, right, shared.batch, (), result.dtype)
    products = builder.trace(torch.reshape, products, list(result.shape))
    if op.target is aten.baddbmm.default:
        products = builder.trace(_with_bias, products, op.args[0], op.named["beta"], op.named["alpha"])
    builder.define(result, products)
    return Replacement(builder.ops, f"{shared.value.describe(graph.sizes)} is multiplied without its broadcast")


def _with_bias(products: Tensor, bias: Tensor, beta: float, alpha: float) -> Tensor:
    products = products if alpha == 1 else products * alpha
    return products if beta == 0 else products.add(bias, alpha=beta)  # with beta 0, a NaN in the bias is not read


@register_rewrite(before="fold_broadcast")
def fold_gradient(graph: Graph, op: Op, context: Context) -> Replacement | None:
    if op.target is not aten.sum.dim_IntList or op.args[0].rank < 3 or op.args[0].numel == 0:
        return None
    per_sample, result = op.args[0], op.result
    batch, dims = per_sample.shape[:-2], reduced_dims(op)
    summed = [dim for dim in dims if dim < len(batch)]
    terms = _products(graph, per_sample, transposed=False)
    if not terms or all(batch[dim] == 1 for dim in summed):
        return None
    builder = context.builder(op.origin)
    folded = [multiply(builder, term.left, term.right, batch, summed, term.dtype) for term in terms]
    matrix_dims = [dim - per_sample.rank for dim in dims if dim >= len(batch)]

    def total(parts: list[Tensor], shape: list[int]) -> Tensor:
        parts = [part.to(result.dtype) for part in parts]
        parts = [part if term.factor == 1 else part * term.factor for part, term in zip(parts, terms, strict=True)]
        whole = sum(parts[1:], parts[0])
        return (whole.sum(matrix_dims) if matrix_dims else whole).reshape(shape)

    builder.define(result, builder.trace(total, folded, list(result.shape)))
    return Replacement(builder.ops, f"{per_sample.describe(graph.sizes)} and its sum are one contraction")


@dataclass(frozen=True)
class _Product:
    left: Matrices
    right: Matrices
    dtype: torch.dtype | None
    factor: float = 1


def _products(graph: Graph, value: Value, transposed: bool) -> list[_Product] | None:
    """`value` as a sum of batched products that nothing else reads."""
    op = graph.producer.get(value)
    if op is None or len(graph.users[value]) != 1 or value in graph.returned:
        return None
    if swaps_last_two(op) or regroups_batch(op) or is_cast(op):
        return _products(graph, op.args[0], transposed != swaps_last_two(op))
    if op.name == "mul" and len(op.operands) == 1 and isinstance(op.args[1], (int, float)):
        terms = _products(graph, op.args[0], transposed)
        return terms and [replace(term, factor=term.factor * op.args[1]) for term in terms]
    if is_plain_add(op):
        first, second = (_products(graph, term, transposed) for term in op.args)
        return first + second if first and second else None
    if op.target is not aten.bmm.default or any(graph.root(factor) in graph.written for factor in op.args):
        return None
    left, right = (unflattened(graph, factor) for factor in op.args)
    if transposed:
        left, right = Matrices(right.value, not right.transposed), Matrices(left.value, not left.transposed)
    return [_Product(left, right, op.result.dtype)]
