"""Computes a 16-bit weight's gradient with one rounding, and without a float32 copy of it.

Summing the gradient over shards of the batch takes a float32 accumulator of twice its size. But one matmul over the
whole batch gives any block of the gradient's rows, with no accumulator. That matmul needs a block of columns of the
wide tensors. So the loop over the batch keeps each token's few statistics, and a second loop uses them to recompute the
wide tensors, a block of columns at a time.

The gradient's own memory has room for float32 sums of half its rows. If the first loop sums that half, the second
repeats only half of the forward.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lowtide.graph.intrinsics import ADD_PRODUCT, Loop
from lowtide.graph.ir import Graph, Intrinsic, Op, Value, call
from lowtide.graph.order import ordered
from lowtide.graph.recipes import recipe_of
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.phases import phases_of
from lowtide.passes.loops.tiling import Tiling
from lowtide.passes.loops.wide.attempt import attempt_at
from lowtide.passes.loops.wide.region import Wide
from lowtide.policy import policy
from lowtide.proposals import Context

aten = torch.ops.aten

# A placeholder op for the gradient while its two loops are built. It reads both, so that neither is dead code.
_JOIN = Intrinsic()


def rows_that_fit(region: Wide, product: Op) -> int:
    """How many of the gradient's rows can be summed in its own memory."""
    gradient, left = product.result, product.args[0]
    is_by_rows = region.is_wide(left) and gradient.has_strides(dense_strides(gradient.shape))
    is_static = all(isinstance(size, int) for size in gradient.shape)
    return gradient.shape[0] // (2 * policy().tile) * policy().tile if is_by_rows and is_static else 0


def with_gradient_by_columns(region: Wide, product: Op, early: int, context: Context) -> Graph | None:
    """Sum only the first `early` rows of the matmul `product` over the shards, and make the rest in a second loop.

    Returns None if one more loop cannot make them.
    """
    wide = [(x, tiling) for x, tiling in region.operands(product) if region.flows(x, tiling) and region.is_wide(x)]
    if len(wide) != 1 or product.target is not aten.mm.default:
        return None
    ((factor, rows),) = wide
    assert rows
    recipe = recipe_of(region.graph, [factor], _wide_and_flowing(region).__contains__)
    if recipe.is_blocked:
        return None
    renamed: dict[Value, Value] = {}
    again = [op.copied(renamed) for op in recipe.ops]
    first, second = (each.copied({}) for each in (product, product.reading(renamed)))
    join = call(_JOIN, first.result, second.result, result=product.result)
    made = [first, *again, second, join] if early else [*again, product.reading(renamed)]
    graph = without_dead_code(region.graph.replacing({product: made}))

    seeds = [x for x, tiling in region.tilings.items() if tiling == region.tiling and x in graph.producer]
    by_rows = Wide(graph, seeds, region.tiling, region.narrow)
    if not (phases := phases_of(by_rows)):
        return None
    graph = with_loops(by_rows, phases, context, short=[first.result])
    by_columns = attempt_at(graph, Tiling(factor.shape, (1 - rows.dim,)), context)
    if by_columns.stays_whole or len(by_columns.phases) != 1:
        return None
    graph = with_loops(by_columns.region, by_columns.phases, context)
    return _in_one_buffer(graph, join, early, context) if early else graph


def _wide_and_flowing(region: Wide) -> set[Value]:
    read = (operand for op in region.placements for operand in region.operands(op))
    return {value for value, tiling in read if region.flows(value, tiling) and region.is_wide(value)}


def _in_one_buffer(graph: Graph, join: Op, early: int, context: Context) -> Graph | None:
    """Both loops still make the whole gradient. Limit the first to `early` rows, and the second to the rest."""
    sums, blocks = map(graph.base, join.args)
    first, second = graph.producer[sums], graph.producer[blocks]
    if not (isinstance(first.target, Loop) and isinstance(second.target, Loop) and second.values == (blocks,)):
        return None
    body = first.target.body
    (add,) = body.users[body.inputs[len(first.args) + first.values.index(sums)]]
    summing = replace(first.target, body=body.replacing({add: _adding_in_float32(add, early, context)}))
    rounded = call(_ROUND_IN_PLACE, sums, early, result=sums.like())
    loop = second.target
    filling = replace(loop, extent=loop.extent - early, dims=(*loop.dims, 0), results=(), done=early)
    replacements = {
        first: [first.but(target=summing), rounded],
        second: [second.but(target=filling, args=(*second.args, rounded.result))],
        join: [call(aten.alias.default, blocks, result=join.result)],
    }
    return ordered(without_dead_code(graph.replacing(replacements)))


def _adding_in_float32(add: Op, rows: int, context: Context) -> list[Op]:
    total, left, right = add.args
    builder = context.builder(add.origin)
    sums = builder.trace(_as_float32, total, rows)
    part = builder.emit(aten.slice.Tensor, left, 0, 0, rows, result=left.like(shape=(rows, left.shape[1])))
    builder.emit(ADD_PRODUCT, sums, part, right, result=sums.like())
    return builder.ops


def _as_float32(gradient: Tensor, rows: int) -> Tensor:
    return gradient[: 2 * rows].view(rows, -1).view(torch.float32)


def _round_in_place(gradient: Tensor, rows: int) -> Tensor:
    """Round the float32 sums of the first `rows` rows to 16 bits, within the gradient's own memory.

    The sums of rows n to 2n occupy the gradient's rows 2n to 4n. Going up in doubling blocks therefore overwrites only
    sums that have been read.
    """
    sums = _as_float32(gradient, rows)
    gradient[0] = sums[0].clone()
    for start in (1 << power for power in range((rows - 1).bit_length())):
        gradient[start : min(2 * start, rows)] = sums[start : 2 * start]
    return gradient


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("round_in_place(Tensor(a!) gradient, int rows) -> Tensor(a!)")
_library.impl("round_in_place", _round_in_place, "CompositeExplicitAutograd")
_ROUND_IN_PLACE = torch.ops.lowtide.round_in_place.default
