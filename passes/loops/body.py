"""Builds one loop's body, and the ops before the loop that give each tiled operand a single dimension of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.builder import Builder, laid_out
from lowtide.graph.intrinsics import ROWS
from lowtide.graph.ir import Op, Value, map_leaves
from lowtide.graph.kinds import is_factory
from lowtide.graph.ops import info
from lowtide.graph.sizes import Size, dense_strides
from lowtide.passes.loops import windows
from lowtide.passes.loops.flatten import into_rows
from lowtide.passes.loops.placement import only_reshapes
from lowtide.passes.loops.region import Region
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling, tensor_arguments

aten = torch.ops.aten


class Body:
    """`before` collects the ops that prepare the loop's operands, and `builder` those that run on each shard."""

    def __init__(self, region: Region, before: Builder, scope: Scope, executor: str) -> None:
        self.region, self.graph, self.rows, self.executor = region, region.graph, region.symbol, executor
        self.before, self.builder = before, Builder(scope)
        self.shards: dict[tuple[Value, Tiling | None], Value] = {}
        self.operands: list[tuple[Value, int | None, Value]] = []  # (outside the loop, the rows' dimension, inside it)
        self._helpers: dict[object, Value] = {}

    def add(self, op: Op, placement: Placement) -> list[Value]:
        """Emit `op` on one shard, and give its results."""
        self.builder.origin = op.origin
        shards = list(map(self._operand, tensor_arguments(op), placement.operands))
        self.builder.origin = op.origin
        if combiner := next((how for how in placement.results if isinstance(how, Combiner)), None):
            shards = [self._masked(x, tiling, combiner) for x, tiling in zip(shards, placement.operands, strict=True)]
        results = [placement.emit(self, op, shards)] if placement.emit else self._same_op(op, placement, shards)
        for value, how, result in zip(op.values, placement.results, results, strict=True):
            if not isinstance(how, Combiner):
                self.shards[value, how] = result
        return results

    def whole(self, value: Value) -> Value:
        return self._operand(value, None)

    def start(self, tiling: Tiling) -> Value:
        """The index of the shard's first row, as a tensor."""
        if "start" not in self._helpers:
            device = next(iter(self.shards.values())).device
            numbers = self.before.trace(lambda extent: torch.arange(extent, device=device), tiling.extent)
            self._helpers["start"] = self.builder.trace(torch.select, self._taken(numbers, 0), 0, 0)
        return self._helpers["start"]

    def kept_rows(self, tiling: Tiling) -> Value:
        """Which of the shard's rows are in the window, shaped to broadcast against the shard."""
        assert tiling.window
        if tiling.window not in self._helpers:
            device = next(iter(self.shards.values())).device
            kept = self.before.trace(windows.kept_rows, astuple(tiling.window), device)
            self._helpers[tiling.window] = self._taken(kept, 0)
        shape = [self.rows, *[1] * (len(tiling.shape) - tiling.dim - 1)]
        return self.builder.trace(torch.reshape, self._helpers[tiling.window], shape)

    def _piece(self, value: Value, tiling: Tiling) -> Value:
        return tiling.piece(value, self.rows, self.graph.sizes)

    def _same_op(self, op: Op, placement: Placement, shards: Sequence[Value]) -> list[Value]:
        if not self.region.is_batch:  # a batch's shards were laid out when they were cut
            shards = self._as_the_kernel_needs(op, placement, shards)
        remaining = iter(shards)
        args, kwargs = map_leaves((op.args, dict(op.kwargs)), lambda x: next(remaining) if isinstance(x, Value) else x)
        results = {
            value: self._piece(value, how) if isinstance(how, Tiling) else value.like()
            for value, how in zip(op.values, placement.results, strict=True)
        }
        # The search plans a body afresh, and finds the user's checkpoints again if they pay. A step in making a
        # quantised weight whole is outside the region, and stays marked so that it is never kept.
        checkpointed = op.checkpointed and op not in self.region.placements and not op.is_view
        new = op.but(
            args=args, kwargs=kwargs, results=tuple(x and results[x] for x in op.results), checkpointed=checkpointed
        )
        if any(placement.results) and only_reshapes(self.graph, op) and op.name != "unsqueeze":
            # Also for `squeeze`, which would drop the rows of a shard that has one.
            new = new.but(target=aten.view.default, args=(args[0], list(new.result.shape)), kwargs={})
        elif resize := info(op).resize:
            new = resize(new)
        self.builder.ops.append(new)
        return list(new.values)

    def _as_the_kernel_needs(self, op: Op, placement: Placement, shards: Sequence[Value]) -> Sequence[Value]:
        if info(op).contiguous_statistics:
            pairs = zip(shards, placement.operands, strict=True)
            shards = [self._contiguous(x) if tiling and x.shape[-1] == 1 else x for x, tiling in pairs]
        if info(op).keeps_layouts:
            shards = list(map(self._laid_out_like, shards, tensor_arguments(op), placement.operands))
        return shards

    def _contiguous(self, shard: Value) -> Value:
        copy = shard.like(stride=dense_strides(shard.shape))
        return self.builder.emit(aten.clone.default, shard, memory_format=torch.contiguous_format, result=copy)

    def _laid_out_like(self, shard: Value, whole: Value, tiling: Tiling | None) -> Value:
        """A shard of a dense tensor has gaps, unless it was cut along the outermost dimension."""
        if tiling is None or not whole.is_dense(self.graph.sizes):
            return shard
        if not shard.has_strides(self._piece(whole, tiling).stride):
            return self.builder.trace(laid_out, shard, whole.layout(self.graph.sizes))
        if whole.has_strides(dense_strides(whole.shape)):  # a free check, in case a kernel chose other strides
            return self.builder.emit(aten.contiguous.default, shard, result=shard.like())
        return shard

    def _masked(self, shard: Value, tiling: Tiling | None, combiner: Combiner) -> Value:
        if tiling is None or tiling.window is None:
            return shard
        return self.builder.trace(torch.where, self.kept_rows(tiling), shard, neutral(combiner, shard.dtype))

    def _operand(self, value: Value, tiling: Tiling | None) -> Value:
        if (value, tiling) in self.shards:
            return self.shards[value, tiling]
        if placement := self._made_inside(value, tiling):
            self.add(self.graph.producer[value], placement)
        else:
            self.before.origin = value.origin
            self.shards[value, tiling] = self._cut(value, tiling) if tiling else self._taken(value, None)
        return self.shards[value, tiling]

    def _made_inside(self, value: Value, tiling: Tiling | None) -> Placement | None:
        maker = self.graph.producer.get(value)
        if tiling is None and self.executor == "inductor" and maker and self._is_constant(maker):
            return Placement.whole(maker)
        return self.region.made_inside(value, tiling)

    def _is_constant(self, op: Op) -> bool:
        """Whether `op` needs no operand, as `arange` does.

        Generated code computes such a tensor faster than it reads it.
        """
        if op.is_view:
            maker = self.graph.producer.get(op.args[0])
            return maker is not None and self._is_constant(maker)
        return is_factory(op) and not op.operands and op.result not in self.graph.written

    def _cut(self, value: Value, tiling: Tiling) -> Value:
        """The shard of a tensor from outside the loop. It has gaps, unless it was cut along the outermost dimension."""
        sizes, rows = self.graph.sizes, into_rows(self.before, value, tiling)
        whole = viewed(self.before, rows, tiling.unmerged(rows, tiling.extent))
        shard = self._taken(whole, tiling.unmerged_dim)
        if self.region.is_batch and rows.is_dense(sizes):  # any kernel of a model may rely on the layout
            piece = self._piece(rows, tiling)
        elif tiling.outer != 1 and rows.stride[tiling.dim] != 0:  # no view can merge across a gap
            piece = tiling.dense_piece(rows, self.rows, sizes)
        else:
            return viewed(self.builder, shard, rows.like(shape=tiling.with_rows(self.rows)))
        if not shard.has_strides(tiling.unmerged(piece, self.rows).stride):
            layout = whole.layout(sizes)
            shard = self.builder.trace(laid_out, shard, layout)
        return viewed(self.builder, shard, piece)

    def _taken(self, outside: Value, dim: int | None) -> Value:
        inside = shard_of(outside, dim, self.rows)
        self.operands.append((outside, dim, inside))
        return inside


def viewed(builder: Builder, value: Value, like: Value) -> Value:
    if value.shape == like.shape:
        return value
    return builder.emit(aten.view.default, value, list(like.shape), result=like)


def shard_of(value: Value, dim: int | None, rows: Size = ROWS) -> Value:
    return value.like(shape=tuple(rows if index == dim else size for index, size in enumerate(value.shape)))


def neutral(combiner: Combiner, dtype: torch.dtype | None) -> float | bool:
    assert dtype
    if dtype is torch.bool:
        return combiner is Combiner.MIN
    if combiner is Combiner.SUM:
        return 0
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return high if combiner is Combiner.MIN else low
