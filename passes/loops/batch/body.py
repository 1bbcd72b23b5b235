"""Writes one loop's body: the same ops as before, on a batch of `samples`."""

from __future__ import annotations

import torch

from lowtide.compat.symbolic import Scope
from lowtide.graph.builder import Builder, laid_out
from lowtide.graph.ir import Op, Value, map_leaves
from lowtide.graph.kinds import CASTS, RESHAPES, is_factory, is_pointwise
from lowtide.graph.ops import info
from lowtide.graph.ops.arguments import tensor_arguments
from lowtide.graph.sizes import Size, evaluate
from lowtide.passes.loops.batch.axes import Axis, Placement, is_reshape, place, unmerged, with_samples
from lowtide.passes.loops.batch.region import Batch

aten = torch.ops.aten


class Body:
    """`before` collects the views that the loop's operands need, and `builder` the ops that run on each part."""

    def __init__(self, batch: Batch, samples: Size, before: Builder, scope: Scope) -> None:
        self.batch, self.graph, self.samples = batch, batch.graph, samples
        self.before, self.builder = before, Builder(scope)
        self.operands: list[
            tuple[Value, int | None, Value]
        ] = []  # (outside the loop, the batch's dimension, inside it)
        self._names: dict[tuple[Value, Axis | None], Value] = {}

    def add(self, op: Op, placement: Placement) -> Op:
        """Emit `op` on one part."""
        given = iter(list(map(self._operand, tensor_arguments(op), placement.operands)))
        args, kwargs = map_leaves((op.args, dict(op.kwargs)), lambda x: next(given) if isinstance(x, Value) else x)
        axes = {x: how if isinstance(how, Axis) else None for x, how in zip(op.values, placement.results, strict=True)}
        results = tuple(value and self._part_of(value, axes[value]) for value in op.results)
        # The search plans the body afresh, and finds the user's checkpoints again if they pay.
        new = op.but(args=args, kwargs=kwargs, results=results, checkpointed=self._is_never_kept(op))
        if any(axes.values()) and (op.target in RESHAPES or op.name == "as_strided" or op.name == "squeeze"):
            # Also for `squeeze`, which would drop the batch of a part with one sample.
            new = new.but(target=aten.view.default, args=(args[0], list(new.result.shape)), kwargs={})
        elif resize := info(op).resize:
            new = resize(new)
        self._names.update(zip(axes.items(), new.values, strict=True))
        self.builder.ops.append(new)
        return new

    def viewed(self, value: Value, like: Value) -> Value:
        return (
            value
            if value.shape == like.shape
            else self.builder.emit(aten.view.default, value, list(like.shape), result=like)
        )

    def shard_of(self, whole: Value, dim: int) -> Value:
        return whole.like(shape=(*whole.shape[:dim], self.samples, *whole.shape[dim + 1 :]))

    def _part_of(self, value: Value, axis: Axis | None) -> Value:
        return with_samples(value, axis, self.batch.extent, self.samples, self.graph.sizes) if axis else value.like()

    def _operand(self, value: Value, axis: Axis | None) -> Value:
        if (value, axis) not in self._names:
            if placement := self._as_repeated(value, axis):
                self.add(self.graph.producer[value], placement)
            elif axis:
                self._names[value, axis] = self._cut(value, axis)
            else:
                self._names[value, None] = value.like()
                self.operands.append((value, None, self._names[value, None]))
        return self._names[value, axis]

    def _as_repeated(self, value: Value, axis: Axis | None) -> Placement | None:
        """How the body makes `value` for itself, if it does."""
        batch, op = self.batch, self.graph.producer.get(value)
        if op is None or not batch.can_move(op) or not (op.is_view or batch.is_light(op)):
            return None
        if axis:
            placement = place(self.graph, op, value, axis, batch.extent)
            return placement if placement and all(isinstance(how, Axis) for how in placement.results) else None
        is_plain_view = op.is_view and (op.name != "as_strided" or is_reshape(self.graph, op))
        if is_plain_view or self._is_never_kept(op) or self._is_larger_than_its_sources(op):
            return Placement((None,) * len(tensor_arguments(op)), (None,) * len(op.values))  # type: ignore[arg-type]
        return None

    def _is_never_kept(self, op: Op) -> bool:
        """Such as a step in making a quantised weight whole."""
        return op.checkpointed and self.batch.is_light(op)

    def _is_larger_than_its_sources(self, op: Op | None) -> bool:
        """Such as a mask, or autocast's copy of a weight. Inside the body, the search need not keep it throughout."""
        if op is None or op.is_ordered or not (is_factory(op) or is_pointwise(op)):
            return False
        if op.target in CASTS and self.graph.base(op.args[0]) not in self.graph.producer:
            return True
        sizes, bases = self.graph.sizes, map(self.graph.base, op.operands)
        large = [value for value in bases if evaluate(value.numel, sizes) >= evaluate(op.result.numel, sizes)]
        return all(self._is_larger_than_its_sources(self.graph.producer.get(value)) for value in large)

    def _cut(self, value: Value, axis: Axis) -> Value:
        whole, dim = unmerged(value, axis, self.batch.extent)
        if whole.rank == value.rank:
            whole = value
        else:
            self.before.emit(aten.view.default, value, list(whole.shape), result=whole)
        shard, part = self.shard_of(whole, dim), self._part_of(value, axis)
        self.operands.append((whole, dim, shard))
        # A kernel may rely on the layout, and a shard has gaps unless it was cut along the outermost dimension.
        if value.is_dense(self.graph.sizes) and not shard.has_strides(unmerged(part, axis, self.samples)[0].stride):
            layout = whole.layout(self.graph.sizes)
            shard = self.builder.trace_once((laid_out, layout), shard, laid_out, layout)
        return self.viewed(shard, part)
