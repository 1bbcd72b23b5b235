"""Sharding gathers and indexed writes that index the tiled dimension, such as `log_probs[arange(n), labels]`.

Each shard handles the indices that fall inside it. For the others, it reads zero or writes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide.graph.ir import Op, Value
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling, tensor_arguments

if TYPE_CHECKING:
    from lowtide.passes.loops.body import Body

aten = torch.ops.aten


def place_lookup(op: Op, index: int, tiling: Tiling) -> Placement | None:
    tensors = tensor_arguments(op)
    whole = (None,) * (len(tensors) - 1)
    writes = op.name in ("index_put", "_unsafe_index_put")
    if tiling.window or tiling.inner != 1 or not (index == 0 or (writes and index == len(tensors))):
        return None
    if op.target is aten.gather.default and tiling.dims == (op.named["dim"] % tensors[0].rank,):
        return Placement((tiling, *whole), (Combiner.SUM,), lambda body, op, shards: _gather(body, op, shards, tiling))
    if not writes and op.name not in ("index", "_unsafe_index"):
        return None
    indices = op.args[1]
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    if indexed != list(range(op.args[0].rank)) or any(index.dtype is torch.bool for index in indices):
        return None
    emit = _index_put if writes else _index
    result = tiling if writes else Combiner.SUM
    return Placement((tiling, *whole), (result,), lambda body, op, shards: emit(body, op, shards, tiling))


def _gather(body: Body, op: Op, shards: Sequence[Value], tiling: Tiling) -> Value:
    def checked(index: Tensor, extent: int) -> Tensor:
        return torch.arange(extent, device=index.device).gather(0, index.reshape(-1)).view(index.shape)

    def gather(source: Tensor, rows: Tensor, start: Tensor) -> Tensor:
        local, inside = _within(rows, start, source.shape[tiling.dim])
        return torch.where(inside, source.gather(tiling.dim, local), source.new_zeros(()))

    rows = body.whole(body.before.trace(checked, op.args[2], tiling.extent))
    return body.builder.trace(gather, shards[0], rows, body.start(tiling))


def _index(body: Body, op: Op, shards: Sequence[Value], tiling: Tiling) -> Value:
    def pick(source: Tensor, indices: list[Tensor], rows: Tensor, start: Tensor) -> Tensor:
        local, inside = _within(rows, start, source.shape[tiling.dim])
        return torch.where(inside, aten.index(source, _in_shard(indices, local, tiling)), source.new_zeros(()))

    return body.builder.trace(pick, shards[0], list(shards[1:]), _rows(body, op, tiling), body.start(tiling))


def _index_put(body: Body, op: Op, shards: Sequence[Value], tiling: Tiling) -> Value:
    def put(base: Tensor, indices: list[Tensor], values: Tensor, rows: Tensor, start: Tensor) -> Tensor:
        count = base.shape[tiling.dim]
        local, inside = _within(rows, start, count)
        if op.named["accumulate"]:
            values = torch.where(inside, values, values.new_zeros(()))
            return base.index_put(_in_shard(indices, local, tiling), values, accumulate=True)
        padded = torch.cat([base, base.narrow(tiling.dim, 0, 1)], tiling.dim)  # an extra row takes the other writes
        written = padded.index_put(_in_shard(indices, torch.where(inside, local, count), tiling), values)
        return written.narrow(tiling.dim, 0, count)

    return body.builder.trace(
        put, shards[0], list(shards[1:-1]), shards[-1], _rows(body, op, tiling), body.start(tiling)
    )


def _rows(body: Body, op: Op, tiling: Tiling) -> Value:
    """The loop's row that each index refers to. A lookup in `arange` wraps negative indices, and raises on bad ones."""

    def look_up(indices: list[Tensor], sizes: list[int], extent: int) -> Tensor:
        return aten.index(torch.arange(extent, device=op.result.device).view(sizes), indices)

    indices, sizes = [op.args[1][dim] for dim in tiling.dims], [tiling.shape[dim] for dim in tiling.dims]
    return body.whole(body.before.trace(look_up, indices, sizes, tiling.extent))


def _within(rows: Tensor, start: Tensor, count: int) -> tuple[Tensor, Tensor]:
    local = rows - start
    inside = (local >= 0) & (local < count)
    return torch.where(inside, local, 0), inside


def _in_shard(indices: list[Tensor], local: Tensor, tiling: Tiling) -> list[Tensor | None]:
    zeros = torch.zeros_like(local)
    return [local if dim == tiling.dim else zeros if dim in tiling.dims else x for dim, x in enumerate(indices)]
