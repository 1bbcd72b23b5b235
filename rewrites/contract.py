"""A broadcast multiply followed by a sum is a matmul.

contract:  sum(a[:, :, None] * b[None], 1)  =  a @ b
"""

from __future__ import annotations

import string

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import reduced_dims
from lowtide.proposals import Context
from lowtide.rewrites.batched import without_dims
from lowtide.rewrites.sites import Replacement, register_rewrite
from lowtide.target.devices import target_of

aten = torch.ops.aten


@register_rewrite
def contract(graph: Graph, op: Op, context: Context) -> Replacement | None:
    multiplication = graph.producer.get(op.args[0]) if op.target is aten.sum.dim_IntList else None
    if multiplication is None or multiplication.target is not aten.mul.Tensor:
        return None
    product, result, pair = multiplication.result, op.result, multiplication.args
    if not all(isinstance(x, Value) and x.dtype == result.dtype and graph.root(x) not in graph.written for x in pair):
        return None
    left, right = (_varying_dims(factor, product) for factor in pair)
    summed = {dim for dim in reduced_dims(op) if product.shape[dim] != 1}
    everything = {dim for dim, size in enumerate(product.shape) if size != 1}
    is_matmul = left - right and right - left and summed & left & right and left | right == everything
    if not is_matmul or not result.is_floating or product.numel == 0:
        return None
    # On a CPU, eager's sum is more accurate than a float32 matmul. A float64 matmul is accurate enough, and still far
    # faster.
    dtype = torch.float64 if result.dtype is torch.float32 and target_of(result.device).is_cpu else result.dtype
    if dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        reason = "a float32 matmul may round to fewer bits here than the multiply and the sum do"
        context.refuse("contract", reason, op.origin, 'torch.set_float32_matmul_precision("highest")')
        return None

    def letters(dims: set[int]) -> str:
        return "".join(string.ascii_letters[dim] for dim in sorted(dims))

    def compact(factor: Tensor, dims: set[int]) -> Tensor:
        missing = product.rank - factor.dim()
        return without_dims(factor, [dim for dim in range(factor.dim()) if dim + missing not in dims]).to(dtype)

    def matmul(first: Tensor, second: Tensor, shape: list[int]) -> Tensor:
        equation = f"{letters(left)},{letters(right)}->{letters(everything - summed)}"
        return torch.einsum(equation, compact(first, left), compact(second, right)).to(result.dtype).reshape(shape)

    builder = context.builder(op.origin)
    builder.define(result, builder.trace(matmul, *pair, list(result.shape)))
    return Replacement(builder.ops, f"the product {product.describe(graph.sizes)} and its sum are one matmul")


def _varying_dims(factor: Value, product: Value) -> set[int]:
    missing = product.rank - factor.rank
    return {dim + missing for dim, size in enumerate(factor.shape) if size != 1 and factor.stride[dim] != 0}
