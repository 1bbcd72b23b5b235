"""Split rules: each gives the `Signature` of one call, or None if it cannot be split. `table.py` assigns them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.ops.arguments import reduced_dims, tensor_arguments
from lowtide.graph.ops.record import Combiner, Labels, Signature
from lowtide.graph.sizes import same_size


def _all_but(value: Value, *whole: int) -> list[int | None]:
    whole = tuple(dim % max(value.rank, 1) for dim in whole)
    return [None if dim in whole else dim for dim in range(value.rank)]


def _along(op: Op, *whole: int) -> Signature:
    """Tensors of one rank, which correspond everywhere but along `whole`."""
    operands = [_all_but(value, *whole) for value in tensor_arguments(op)]
    return Signature(operands, [_all_but(value, *whole) for value in op.values])


def _trailing(value: Value, rank: int) -> Labels:
    return range(rank - value.rank, rank)


def elementwise(op: Op) -> Signature:
    rank = op.result.rank
    operands = [_trailing(value, rank) for value in tensor_arguments(op)]
    return Signature(operands, [range(rank)] * len(op.values), broadcasts=True)


def permute(op: Op) -> Signature:
    rank = op.result.rank
    return Signature([range(rank)], [[dim % rank for dim in op.args[1]]])


def transpose(op: Op) -> Signature:
    order, (first, second) = list(range(op.result.rank)), op.args[1:] or (0, -1)
    order[first], order[second] = order[second], order[first]
    return Signature([range(len(order))], [order])


def select(op: Op) -> Signature:
    labels = _all_but(op.args[0], op.named["dim"])
    return Signature([labels], [[label for label in labels if label is not None]] * len(op.values))


def select_scatter(op: Op) -> Signature:
    labels = _all_but(op.result, op.named["dim"])
    return Signature([labels, [label for label in labels if label is not None]], [labels])


def along_dim(op: Op) -> Signature | None:
    ranks = {value.rank for value in (*op.operands, *op.values)}
    return _along(op, op.named["dim"]) if len(ranks) == 1 else None


def along_dims(op: Op) -> Signature:
    return _along(op, *reduced_dims(op))


def pad(op: Op) -> Signature:
    return _along(op, *(-1 - index // 2 for index, amount in enumerate(op.args[1]) if amount != 0))


def indexed_along_dim(op: Op) -> Signature:
    # An index may be smaller than what it indexes, and then their rows do not correspond.
    tensors = [*tensor_arguments(op), op.result]
    uneven = [dim for dim, size in enumerate(op.result.shape) if not all(_has(x, dim, size) for x in tensors)]
    return _along(op, op.named["dim"], *uneven)


def _has(value: Value, dim: int, size: object) -> bool:
    return dim < value.rank and same_size(value.shape[dim], size)


def index_select(op: Op) -> Signature | None:
    source, dim, index = op.args
    return Signature([_all_but(source, dim), [dim % source.rank][: index.rank]], [range(source.rank)])


def index_update(op: Op) -> Signature:
    labels = _all_but(op.result, op.named["dim"])
    _, index, *source = tensor_arguments(op)
    return Signature([labels, [None] * index.rank, *(labels[: value.rank] for value in source)], [labels])


def embedding(op: Op) -> Signature:
    rank = op.args[1].rank
    return Signature([[None, rank], range(rank)], [range(rank + 1)])


def index(op: Op) -> Signature | None:
    source, indices = op.args[:2]
    tensors = [index for index in indices if index is not None]
    if any(index.dtype is torch.bool for index in tensors):
        return None
    rank = max(index.rank for index in tensors)
    picked = [("picked", dim) for dim in range(rank)]
    labels = _all_but(source, *(dim for dim, index in enumerate(indices) if index is not None))
    operands: list[Any] = [labels, *(picked[rank - index.rank :] for index in tensors)]
    return Signature(operands, [_indexed_labels(labels, picked)], broadcasts=True)


def index_put(op: Op) -> Signature | None:
    base, indices, values = op.args[:3]
    tensors = [index for index in indices if index is not None]
    if any(index.dtype is torch.bool for index in tensors):
        return None
    labels = _all_but(base, *(dim for dim, index in enumerate(indices) if index is not None))
    written = _indexed_labels(labels, [None] * max(index.rank for index in tensors))
    of_values = written[max(0, len(written) - values.rank) :]
    operands: list[Any] = [labels, *([None] * index.rank for index in tensors), of_values]
    return Signature(operands, [labels], broadcasts=True) if values.rank <= len(written) else None


def _indexed_labels(labels: Labels, picked: Labels) -> list[Hashable]:
    """The indices' dimensions take the place of the indexed ones if those are neighbours, and come first if not."""
    indexed = [dim for dim, label in enumerate(labels) if label is None]
    rest = [label for label in labels if label is not None]
    at = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    return [*rest[:at], *picked, *rest[at:]]


def matmul(op: Op) -> Signature:
    batch = "b" * (op.result.rank - 2)
    if len(tensor_arguments(op)) == 2:
        return Signature([batch + "mk", batch + "kn"], [batch + "mn"], Combiner.SUM)
    bias = (batch + "mn")[op.result.rank - op.args[0].rank :]
    return Signature([bias, batch + "mk", batch + "kn"], [batch + "mn"], broadcasts=True)


def matrix_vector(op: Op) -> Signature:
    return Signature(["mk", "k"], ["m"], Combiner.SUM)


def reduction(combiner: Combiner | None = None) -> Callable[[Op], Signature]:
    def rule(op: Op) -> Signature:
        source, dims = op.args[0], reduced_dims(op)
        kept = [dim for dim in range(source.rank) if dim not in dims]
        labels = _all_but(source, *dims) if op.result.rank == source.rank else kept
        # The positions that `max.dim` also returns do not combine.
        return Signature([range(source.rank)], [labels] * len(op.values), None if op.unpacks else combiner)

    return rule


def norm(op: Op) -> Signature | None:
    source, normalized = op.named["input"], len(op.named["normalized_shape"])
    rows = _all_but(source, *range(-normalized, 0))

    def labels(value: Value) -> Labels:
        return rows if value.rank == source.rank else [None] * value.rank

    if normalized == source.rank:
        return None
    return Signature(list(map(labels, tensor_arguments(op))), list(map(labels, op.values)), Combiner.SUM)


def distances(op: Op) -> Signature | None:
    """Not `_cdist_forward`: it picks its formula by the number of rows, so a shard might round differently."""
    return Signature([["m", None], ["n", None]], ["mn"]) if op.result.rank == 2 else None
