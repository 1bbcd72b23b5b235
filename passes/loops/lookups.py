"""Sharding gathers and indexed writes that index the split dimension, such as `log_probs[arange(n), labels]`.

Each shard handles the indices that fall inside it. For the others, it reads zero or writes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide.graph.ir import Op, Value
from lowtide.passes.loops.tiling import Combiner, Placement, Split, tensor_arguments

if TYPE_CHECKING:
    from lowtide.passes.loops.body import Body

aten = torch.ops.aten


def place_lookup(op: Op, index: int, split: Split) -> Placement | None:
    tensors = tensor_arguments(op)
    whole = (None,) * (len(tensors) - 1)
    writes = op.name in ("index_put", "_unsafe_index_put")
    if split.window or split.inner != 1 or not (index == 0 or (writes and index == len(tensors))):
        return None
    if op.target is aten.gather.default and split.dims == (op.named["dim"] % tensors[0].rank,):
        return Placement((split, *whole), (Combiner.SUM,), lambda body, op, shards: _gather(body, op, shards, split))
    if not writes and op.name not in ("index", "_unsafe_index"):
        return None
    indices = op.args[1]
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    if indexed != list(range(op.args[0].rank)) or any(index.dtype is torch.bool for index in indices):
        return None
    emit = _index_put if writes else _index
    result = split if writes else Combiner.SUM
    return Placement((split, *whole), (result,), lambda body, op, shards: emit(body, op, shards, split))


def _gather(body: Body, op: Op, shards: Sequence[Value], split: Split) -> Value:
    def checked(index: Tensor, extent: int) -> Tensor:
        return torch.arange(extent, device=index.device).gather(0, index.reshape(-1)).view(index.shape)

    def gather(source: Tensor, rows: Tensor, start: Tensor) -> Tensor:
        local, inside = _within(rows, start, source.shape[split.dim])
        return torch.where(inside, source.gather(split.dim, local), source.new_zeros(()))

    rows = body.whole(body.before.trace(checked, op.args[2], split.extent))
    return body.builder.trace(gather, shards[0], rows, body.start(split))


def _index(body: Body, op: Op, shards: Sequence[Value], split: Split) -> Value:
    def pick(source: Tensor, indices: list[Tensor], rows: Tensor, start: Tensor) -> Tensor:
        local, inside = _within(rows, start, source.shape[split.dim])
        return torch.where(inside, aten.index(source, _in_shard(indices, local, split)), source.new_zeros(()))

    return body.builder.trace(pick, shards[0], list(shards[1:]), _rows(body, op, split), body.start(split))


def _index_put(body: Body, op: Op, shards: Sequence[Value], split: Split) -> Value:
    def put(base: Tensor, indices: list[Tensor], values: Tensor, rows: Tensor, start: Tensor) -> Tensor:
        count = base.shape[split.dim]
        local, inside = _within(rows, start, count)
        if op.named["accumulate"]:
            values = torch.where(inside, values, values.new_zeros(()))
            return base.index_put(_in_shard(indices, local, split), values, accumulate=True)
        padded = torch.cat([base, base.narrow(split.dim, 0, 1)], split.dim)  # an extra row takes the other writes
        written = padded.index_put(_in_shard(indices, torch.where(inside, local, count), split), values)
        return written.narrow(split.dim, 0, count)

    return body.builder.trace(put, shards[0], list(shards[1:-1]), shards[-1], _rows(body, op, split), body.start(split))


def _rows(body: Body, op: Op, split: Split) -> Value:
    """The loop's row that each index refers to. A lookup in `arange` wraps negative indices, and raises on bad ones."""

    def look_up(indices: list[Tensor], sizes: list[int], extent: int) -> Tensor:
        return aten.index(torch.arange(extent, device=op.result.device).view(sizes), indices)

    indices, sizes = [op.args[1][dim] for dim in split.dims], [split.shape[dim] for dim in split.dims]
    return body.whole(body.before.trace(look_up, indices, sizes, split.extent))


def _within(rows: Tensor, start: Tensor, count: int) -> tuple[Tensor, Tensor]:
    local = rows - start
    inside = (local >= 0) & (local < count)
    return torch.where(inside, local, 0), inside


def _in_shard(indices: list[Tensor], local: Tensor, split: Split) -> list[Tensor | None]:
    zeros = torch.zeros_like(local)
    return [local if dim == split.dim else zeros if dim in split.dims else x for dim, x in enumerate(indices)]
