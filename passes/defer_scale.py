"""Applies a scalar factor after a linear computation instead of before it: f(s) = s * f(1).

A backward is linear in its tangent. Started from 1, it need not wait for the end of forward. It can then run inside the
forward's loop, while a shard's or a term's activations are still in memory.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.linear import is_linear
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.proposals import Context

aten = torch.ops.aten


def loss_tangent(graph: Graph) -> Value | None:
    """The graph's scalar tangent, if it has exactly one."""
    cut = cut_of(graph)
    scalars = [tangent for tangent in cut.values if tangent.numel == 1] if cut else []
    return scalars[0] if len(scalars) == 1 else None


def defer_scale(
    graph: Graph, scale: Value, wanted: Collection[Op], context: Context, unscaled: dict[Value, Value] | None = None
) -> Graph | None:
    """Rewrite the `wanted` ops that are linear in `scale` so that they do not wait for it. None if there are none.

    If `unscaled` is given, it is filled with the unscaled version of each value that was proportional to `scale`.
    """
    if not context.options.allows("defer_scale"):
        return None
    linear = _linear_in(graph, scale, {*wanted, *graph.ancestors(value for op in wanted for value in op.operands)})
    if not any(op in linear for op in wanted):
        return None
    if any(value.dtype is torch.float16 for op in linear for value in op.values):
        reason = "float16 gradients underflow without their scale, so backward cannot run before it is known"
        context.refuse("defer_scale", reason, next(op for op in linear if op in wanted).origin, "bfloat16 is faster")
        return None
    one = scale.like(name="one")
    unscaled = {} if unscaled is None else unscaled
    unscaled[scale] = one
    start = call(aten.full.default, list(scale.shape), 1, dtype=scale.dtype, device=scale.device, result=one)
    cut = cut_of(graph)
    is_tangent = cut is not None and scale in cut.values
    replacements = {}
    for op in linear:
        copy = op.copied(unscaled)
        if op.is_view or all(value.numel == 1 for value in op.operands):
            replacements[op] = [copy, op]
        else:
            scaled = [_scaled(value, unscaled[value], scale, is_tangent, context) for value in op.values]
            replacements[op] = [copy, *(each for ops in scaled for each in ops)]
    replacements[next(iter(linear))].insert(0, start)
    return ordered(without_dead_code(graph.replacing(replacements)))


def _linear_in(graph: Graph, scale: Value, allowed: set[Op]) -> dict[Op, None]:
    proportional = {scale}
    linear: dict[Op, None] = {}
    for op in graph.ops:
        if op in allowed and any(value in proportional for value in op.operands):
            is_stable = not any(graph.root(value) in graph.written for value in op.values)
            if is_stable and is_linear(graph, op, proportional.__contains__):
                linear[op] = None
                proportional.update(op.values)
    return linear


def _scaled(value: Value, unscaled: Value, scale: Value, is_finite: bool, context: Context) -> list[Op]:
    keeps_type = value.dtype == scale.dtype or value.rank > 0
    if is_finite and scale.rank == 0 and keeps_type and scale.device == value.device:
        return [call(aten.mul.Tensor, unscaled, scale, result=value)]

    def multiply(tensor: Tensor, factor: Tensor) -> Tensor:
        product = (tensor * factor.reshape(()).to(tensor.device)).to(tensor.dtype)
        # The scale may be 1 / 0, as in a mean over no labels. Eager masks that to zero, so keep zeros as zeros.
        return product if is_finite else torch.where(tensor == 0, tensor, product)

    builder = context.builder(value.origin)
    builder.define(value, builder.trace(multiply, unscaled, scale))
    return builder.ops
