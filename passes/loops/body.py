"""Builds one loop's body, and the ops before the loop that give each split operand a single dimension of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.builder import Builder, laid_out
from lowtide.graph.intrinsics import ROWS
from lowtide.graph.ir import Graph, Op, Value, map_leaves
from lowtide.graph.kinds import is_factory
from lowtide.graph.ops import info
from lowtide.graph.sizes import Size, dense_strides
from lowtide.passes.loops import windows
from lowtide.passes.loops.flatten import into_rows
from lowtide.passes.loops.tiling import Combiner, Placement, Split, tensor_arguments

aten = torch.ops.aten


class Body:
    """`before` collects the ops that prepare the loop's operands, and `builder` those that run on each shard."""

    def __init__(self, graph: Graph, before: Builder, scope: Scope, *, inlines: bool) -> None:
        self.graph, self.before, self.builder = graph, before, Builder(scope)
        self.inlines = inlines
        self.shards: dict[tuple[Value, Split | None], Value] = {}
        self.operands: list[tuple[Value, int | None, Value]] = []  # (outside the loop, split dimension, inside it)
        self._helpers: dict[object, Value] = {}

    def add(self, op: Op, placement: Placement, operands: Sequence[tuple[Value, Split | None]]) -> list[Value]:
        """Emit `op` on one shard, and give its results."""
        self.builder.origin = op.origin
        shards = [self._operand(value, split) for value, split in operands]
        if combiner := next((how for how in placement.results if isinstance(how, Combiner)), None):
            shards = [self._masked(shard, split, combiner) for shard, (_, split) in zip(shards, operands, strict=True)]
        results = [placement.emit(self, op, shards)] if placement.emit else self._same_op(op, placement, shards)
        for value, how, result in zip(op.values, placement.results, results, strict=True):
            if isinstance(how, Split):
                self.shards[value, how] = result
        return results

    def whole(self, value: Value) -> Value:
        return self._operand(value, None)

    def start(self, split: Split) -> Value:
        """The index of the shard's first row, as a tensor."""
        if "start" not in self._helpers:
            device = next(iter(self.shards.values())).device
            numbers = self.before.trace(lambda extent: torch.arange(extent, device=device), split.extent)
            self._helpers["start"] = self.builder.trace(torch.select, self._cut(numbers, 0), 0, 0)
        return self._helpers["start"]

    def kept_rows(self, split: Split) -> Value:
        """Which of the shard's rows are in the split's window, shaped to broadcast against the shard."""
        assert split.window
        if split.window not in self._helpers:
            device = next(iter(self.shards.values())).device
            kept = self.before.trace(windows.kept_rows, astuple(split.window), device)
            self._helpers[split.window] = self._cut(kept, 0)
        shape = [ROWS, *[1] * (len(split.shape) - split.dim - 1)]
        return self.builder.trace(torch.reshape, self._helpers[split.window], shape)

    def reshaped(self, shard: Value, like: Value, split: Split) -> Value:
        return viewed(self.builder, shard, self.with_rows(like, split, ROWS))

    def with_rows(self, value: Value, split: Split, rows: Size, *, dense: bool = False) -> Value:
        """A value like `value`, with the same order of strides, but with `rows` rows along `split`."""
        shape, layout = split.with_rows(rows), value.layout(self.graph.sizes)
        real = [dense or stride != 0 for stride in value.stride]
        strides = dense_strides([size if is_real else 1 for size, is_real in zip(shape, real, strict=True)], layout)
        return value.like(
            shape=shape, stride=tuple(x if is_real else 0 for x, is_real in zip(strides, real, strict=True))
        )

    def _same_op(self, op: Op, placement: Placement, shards: Sequence[Value]) -> list[Value]:
        if info(op).contiguous_statistics:
            pairs = zip(shards, placement.operands, strict=True)
            shards = [self._contiguous(x) if split and x.shape[-1] == 1 else x for x, split in pairs]
        if info(op).keeps_layouts:
            shards = list(map(self._laid_out_like, shards, tensor_arguments(op), placement.operands))
        remaining = iter(shards)
        args, kwargs = map_leaves((op.args, dict(op.kwargs)), lambda x: next(remaining) if isinstance(x, Value) else x)
        results = {
            value: self.with_rows(value, how, ROWS) if isinstance(how, Split) else value.like()
            for value, how in zip(op.values, placement.results, strict=True)
        }
        op = op.but(args=args, kwargs=kwargs, results=tuple(x and results[x] for x in op.results))
        if resize := info(op).resize:
            op = resize(op)
        self.builder.ops.append(op)
        return list(op.values)

    def _contiguous(self, shard: Value) -> Value:
        copy = shard.like(stride=dense_strides(shard.shape))
        return self.builder.emit(aten.clone.default, shard, memory_format=torch.contiguous_format, result=copy)

    def _laid_out_like(self, shard: Value, whole: Value, split: Split | None) -> Value:
        """A shard of a dense tensor has gaps, unless it was cut along the outermost dimension."""
        if split is None or not whole.is_dense(self.graph.sizes):
            return shard
        if not shard.has_strides(self.with_rows(whole, split, ROWS).stride):
            return self.builder.trace(laid_out, shard, whole.layout(self.graph.sizes))
        if whole.has_strides(dense_strides(whole.shape)):  # a free check, in case a kernel chose other strides
            return self.builder.emit(aten.contiguous.default, shard, result=shard.like())
        return shard

    def _masked(self, shard: Value, split: Split | None, combiner: Combiner) -> Value:
        if split is None or split.window is None:
            return shard
        return self.builder.trace(torch.where, self.kept_rows(split), shard, neutral(combiner, shard.dtype))

    def _operand(self, value: Value, split: Split | None) -> Value:
        maker = self.graph.producer.get(value)
        if split is None and (value, None) not in self.shards and self.inlines and maker and self._is_constant(maker):
            renamed = {operand: self.whole(operand) for operand in maker.operands}
            self.builder.ops.append(maker.copied(renamed))
            self.shards[value, None] = renamed[value]
        if (value, split) not in self.shards:
            self.before.origin = value.origin
            outside = into_rows(self.before, value, split) if split else value
            self.shards[value, split] = self._rows_of(outside, split) if split else self._cut(outside, None)
        return self.shards[value, split]

    def _rows_of(self, outside: Value, split: Split) -> Value:
        if split.inner == 1:
            return self._cut(outside, split.dim)
        shard = self._cut(viewed(self.before, outside, split.by_rows(outside, split.extent)), split.dim)
        return viewed(self.builder, shard, outside.like(shape=split.with_rows(ROWS)))

    def _is_constant(self, op: Op) -> bool:
        """Whether `op` needs no operand, as `arange` does.

        Generated code computes such a tensor faster than it reads it.
        """
        if op.is_view:
            maker = self.graph.producer.get(op.args[0])
            return maker is not None and self._is_constant(maker)
        return is_factory(op) and not op.operands and op.result not in self.graph.written

    def _cut(self, outside: Value, dim: int | None) -> Value:
        inside = shard_of(outside, dim)
        self.operands.append((outside, dim, inside))
        return inside


def viewed(builder: Builder, value: Value, like: Value) -> Value:
    return builder.emit(aten.view.default, value, list(like.shape), result=like)


def shard_of(value: Value, dim: int | None) -> Value:
    return value.like(shape=tuple(ROWS if index == dim else size for index, size in enumerate(value.shape)))


def neutral(combiner: Combiner, dtype: torch.dtype | None) -> float | bool:
    assert dtype
    if dtype is torch.bool:
        return combiner is Combiner.MIN
    if combiner is Combiner.SUM:
        return 0
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return high if combiner is Combiner.MIN else low
