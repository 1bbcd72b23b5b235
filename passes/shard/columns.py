"""A 16-bit weight's gradient that is rounded once, with no float32 copy of it.

Summed over shards of the batch, the gradient needs a float32 accumulator of twice its size. But one matmul over the
whole batch can make any block of its rows. So the loop over the batch keeps the few numbers for each token that the
wide tensors are made from, and a second loop makes those tensors again, a block of columns at a time.

The gradient's own memory has room for float32 sums of half its rows. The first loop can take that half, and then the
second repeats only half of the forward.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lowtide.graph.intrinsics import ADD_PRODUCT, Loop
from lowtide.graph.ir import Graph, Intrinsic, Op, Value, call
from lowtide.graph.kinds import compares_bits
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides
from lowtide.passes.shard.attempt import attempt_at
from lowtide.passes.shard.loops import with_loops
from lowtide.passes.shard.region import Region
from lowtide.passes.shard.split import Split
from lowtide.passes.shard.stages import stages_of
from lowtide.proposals import Context

aten = torch.ops.aten

_TILE = 16
# Stands for the gradient while its two loops are built, and keeps both alive.
_JOIN = Intrinsic()


def rows_that_fit(region: Region, product: Op) -> int:
    """How many of the gradient's rows can be summed in its own memory."""
    gradient, left = product.result, product.args[0]
    is_by_rows = region.is_wide(left) and gradient.has_strides(dense_strides(gradient.shape))
    is_static = all(isinstance(size, int) for size in gradient.shape)
    return gradient.shape[0] // (2 * _TILE) * _TILE if is_by_rows and is_static else 0


def with_gradient_by_columns(region: Region, product: Op, early: int, context: Context) -> Graph | None:
    """`product` is a matmul that the region would sum over its shards, and it still sums the first `early` rows.

    None unless one more loop can make the others.
    """
    wide = [(x, split) for x, split in region.operands(product) if region.flows(x, split) and region.is_wide(x)]
    if len(wide) != 1 or product.target is not aten.mm.default:
        return None
    ((factor, rows),) = wide
    assert rows
    if any(map(compares_bits, recipe := _recipe(region, factor))):
        return None
    renamed: dict[Value, Value] = {}
    again = [op.copied(renamed) for op in recipe]
    first, second = (each.copied({}) for each in (product, product.reading(renamed)))
    join = call(_JOIN, first.result, second.result, result=product.result)
    made = [first, *again, second, join] if early else [*again, product.reading(renamed)]
    graph = without_dead_code(region.graph.replacing({product: made}))

    seeds = [x for x, split in region.splits.items() if split == region.split and x in graph.producer]
    by_rows = Region(graph, seeds, region.split, region.narrow)
    if not (stages := stages_of(by_rows)):
        return None
    graph = with_loops(by_rows, stages, context, short=[first.result])
    by_columns = attempt_at(graph, Split(factor.shape, (1 - rows.dim,)), context)
    if by_columns.stays_whole or len(by_columns.stages) != 1:
        return None
    graph = with_loops(by_columns.region, by_columns.stages, context)
    return _in_one_buffer(graph, join, early, context) if early else graph


def _recipe(region: Region, factor: Value) -> Sequence[Op]:
    """The ops that make `factor` from narrow values, in order."""
    graph, found, pending = region.graph, set(), [factor]
    while pending:
        if (op := graph.producer[pending.pop()]) not in found:
            found.add(op)
            pending += (x for x, split in region.operands(op) if region.flows(x, split) and region.is_wide(x))
    return sorted(found, key=graph.position.__getitem__)


def _in_one_buffer(graph: Graph, join: Op, early: int, context: Context) -> Graph | None:
    """Each loop makes all of the gradient so far. Give the first its `early` rows, and the second the rest."""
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
    """The sums of rows n to 2n lie where the gradient's rows 2n to 4n do, so doubling n overwrites none unread."""
    sums = _as_float32(gradient, rows)
    gradient[0] = sums[0].clone()
    for start in (1 << power for power in range((rows - 1).bit_length())):
        gradient[start : min(2 * start, rows)] = sums[start : 2 * start]
    return gradient


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("round_in_place(Tensor(a!) gradient, int rows) -> Tensor(a!)")
_library.impl("round_in_place", _round_in_place, "CompositeExplicitAutograd")
_ROUND_IN_PLACE = torch.ops.lowtide.round_in_place.default
