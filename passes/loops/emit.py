"""Replacing a region by its loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import ADD_PRODUCT, ROWS, Loop, LoopResult
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import PRODUCTS, is_heavy, is_low_precision
from lowtide.graph.simplify import simplified, without_dead_code
from lowtide.graph.sizes import dense_strides, evaluate
from lowtide.passes.loops.body import Body, neutral, shard_of, viewed
from lowtide.passes.loops.flatten import out_of_rows
from lowtide.passes.loops.online import LOG_ADD_EXP
from lowtide.passes.loops.overwrite import with_gradients_over_logits
from lowtide.passes.loops.region import Phase, with_loops_in_place
from lowtide.passes.loops.tiling import Combiner, Split
from lowtide.passes.loops.wide.region import Region
from lowtide.policy import policy
from lowtide.proposals import Context
from lowtide.target.devices import target_of

aten = torch.ops.aten

_COMBINE = {
    Combiner.SUM: aten.add.Tensor,
    Combiner.MAX: aten.maximum.default,
    Combiner.MIN: aten.minimum.default,
    Combiner.LOG_SUM: LOG_ADD_EXP,
}
_ADDING = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten._unsafe_index_put.default: aten.index_put_.default,
    aten.scatter_add.default: aten.scatter_add_.default,
}
# The example row count for tracing a body. It is large, so that tracing takes no shortcut for small sizes.
_TRACED_ROWS = 997
_FEW_ROWS = 4


def with_loops(
    region: Region,
    phases: Sequence[Phase],
    context: Context,
    short: Sequence[Value] = (),
    most_shards: int | None = None,
) -> Graph:
    """Replace the region's ops with one loop for each of `phases`. The sums in `short` stay in their own type."""
    graph = region.graph
    scope = Scope({**graph.sizes, ROWS: _TRACED_ROWS})
    # Keep the views, because ops outside the region read a loop's results through them.
    replacements: dict[Op, list[Op]] = {op: [] for op in region.placements if not op.is_view}
    for phase in phases:
        replacements[graph.producer[phase.stored[0]]] += _loop(region, phase, short, most_shards, scope, context)
    return without_dead_code(with_loops_in_place(graph, replacements))


@dataclass(frozen=True)
class _Output:
    value: Value
    how: Split | Combiner
    filled: Value  # the loop's own result, before it is reshaped or cast into `value`
    kind: LoopResult


def _loop(
    region: Region, phase: Phase, short: Sequence[Value], most_shards: int | None, scope: Scope, context: Context
) -> list[Op]:
    graph, origin = region.graph, phase.stored[0].origin
    body = Body(graph, context.builder(origin), scope, inlines=context.options.executor == "inductor")
    outputs, pieces = [], []
    for op in phase.ops:
        placement = region.placements[op]
        shards = body.add(op, placement, list(region.operands(op)))
        for value, how, shard in zip(op.values, placement.results, shards, strict=True):
            if value in phase.stored:
                outputs.append(_output(body, value, how, context.options.shard_size, widens=value not in short))
                is_merged = isinstance(how, Split) and how.inner != 1
                pieces.append(viewed(body.builder, shard, how.by_rows(shard, ROWS)) if is_merged else shard)
    inputs = tuple(inside for _, _, inside in body.operands)
    computation = simplified(Graph(inputs, tuple(body.builder.ops), tuple(pieces), scope.sizes))
    if body.inlines:
        computation = with_gradients_over_logits(computation)
    inner = _storing(computation, outputs)
    read = [operand for operand in body.operands if inner.users[operand[2]]]
    inner = inner.but(inputs=(*(inside for _, _, inside in read), *inner.inputs[len(inputs) :]))
    rows = context.options.shard_size or max(1, evaluate(region.split.extent, graph.sizes) // policy().first_shards)
    dims, kinds = tuple(dim for _, dim, _ in read), tuple(x.kind for x in outputs)
    has_samples = any(split.inner != 1 for _, split in body.shards if split)
    loop = Loop(inner, region.split.extent, rows, dims, kinds, most_shards, is_batch=has_samples)
    run = Op(loop, tuple(outside for outside, _, _ in read), {}, tuple(x.filled for x in outputs), True, origin)
    after = [op for output in outputs for op in _finished(context.builder(output.value.origin), output)]
    return [*body.before.ops, run, *after]


def _output(body: Body, value: Value, how: Split | Combiner, most_rows: int | None, *, widens: bool) -> _Output:
    if isinstance(how, Split):
        filled = body.with_rows(value, how, how.extent, dense=True)
        return _Output(value, how, filled if how.inner == 1 else how.by_rows(filled, how.extent), LoopResult(how.dim))
    dtype = _accumulator_type(body.graph, value, most_rows) if how is Combiner.SUM and widens else value.dtype
    filled = value.like(dtype=dtype, stride=dense_strides(value.shape, value.layout(body.graph.sizes)))
    return _Output(value, how, filled, LoopResult(start=neutral(how, dtype)))


def _accumulator_type(graph: Graph, value: Value, most_rows: int | None) -> torch.dtype | None:
    """The type to sum `value` in. It is usually wider than `value`, because every shard adds a rounding."""
    if is_low_precision(value):
        return torch.float32
    # Eager's matmul also sums block by block, so summing its shards in float32 is as accurate, unless they are tiny.
    maker = graph.producer[value]
    is_like_eager = maker.target in _ADDING or (maker.target in PRODUCTS and (most_rows or _FEW_ROWS) >= _FEW_ROWS)
    widens = value.dtype is torch.float32 and target_of(value.device).has_float64 and not is_like_eager
    return torch.float64 if widens else value.dtype


def _storing(computation: Graph, outputs: Sequence[_Output]) -> Graph:
    """The body that writes each of the computation's outputs into the loop's results."""
    targets = [shard_of(output.filled, output.kind.dim) for output in outputs]
    stores: dict[Op | None, list[Op]] = {}
    in_place: dict[Op, Op] = {}
    widened: dict[Op, Op] = {}
    for output, piece, target in zip(outputs, computation.outputs, targets, strict=True):
        maker = computation.producer.get(piece)
        if maker and output.how is Combiner.SUM and maker.target in PRODUCTS:
            plain = aten.addmm_.default if maker.target is aten.mm.default else aten.baddbmm_.default
            add = plain if target.dtype == piece.dtype else ADD_PRODUCT
            in_place[maker] = call(add, target, *maker.args, result=target.like())
            continue
        if maker and output.how is Combiner.SUM and maker.target in _ADDING:
            stores[maker] = _adding_into(target, maker)
            continue
        if maker and output.how is Combiner.SUM and maker.name == "sum" and is_low_precision(piece):
            piece = piece.like(dtype=target.dtype)
            widened[maker] = maker.with_arguments(dtype=target.dtype).but(results=(piece,))
        ops = stores.setdefault(maker, [])
        if isinstance(output.how, Combiner):
            ops.append(call(_COMBINE[output.how], target, piece, result=target.like()))
            piece = ops[-1].result
        ops.append(call(aten.copy_.default, target, piece, result=target.like()))
    # An accumulating matmul ends a segment. To keep segments long, delay it until the next wide result is made.
    ops, waiting, last = list[Op](), list[Op](), list[Op]()
    for op in computation.ops:
        if op in in_place:
            waiting.append(in_place[op])
            continue
        held = [computation.nbytes(factor) for each in waiting for factor in each.args[1:]]
        if held and is_heavy(op) and computation.nbytes(op.result) >= max(held):
            ops, waiting = ops + waiting, []
        ops.append(widened.get(op, op))
        # Copy a matmul's result out last. The copy fuses with nothing anyway, and once the accumulating matmuls have
        # run, it may overwrite their operand.
        (last if in_place and op.target in PRODUCTS else ops).extend(stores.get(op, ()))
    ops += [*stores.get(None, ()), *waiting, *last]
    return without_dead_code(computation.but(inputs=(*computation.inputs, *targets), ops=ops, outputs=()))


def _adding_into(target: Value, scatter: Op) -> list[Op]:
    """The shard's terms go straight into the accumulator, in eager's order, and not first into zeros of its size."""
    terms = next(value for value in reversed(scatter.operands) if value.dtype == scatter.result.dtype)
    wider = terms if terms.dtype == target.dtype else terms.like(dtype=target.dtype, stride=dense_strides(terms.shape))
    cast = call(aten._to_copy.default, terms, dtype=target.dtype, memory_format=torch.contiguous_format, result=wider)
    args = target, *scatter.reading({terms: wider}).args[1:]
    return [
        *[cast] * (wider is not terms),
        scatter.but(target=_ADDING[scatter.target], args=args, results=(target.like(),)),
    ]


def _finished(builder: Builder, output: _Output) -> list[Op]:
    value, how, result = output.value, output.how, output.filled
    if isinstance(how, Split):
        if how.inner != 1:
            stride = (*result.stride[: how.dim], *result.stride[how.dim + 1 :])
            result = viewed(builder, result, result.like(shape=how.with_rows(how.extent), stride=stride))
        result = out_of_rows(builder, result, how)
    elif result.dtype != value.dtype:
        result = builder.emit(aten._to_copy.default, result, dtype=value.dtype, result=result.like(dtype=value.dtype))
    builder.define(value, result)
    return builder.ops
