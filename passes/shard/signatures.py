"""The table: for each ATen op, which dimensions of its operands and results correspond, as in an einsum.

A dimension may be split where it has a label. If a result lacks that label, each shard gives a partial result, and
the signature says how those combine. A dimension labelled None must stay whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_pointwise, reduced_dims
from lowtide.graph.sizes import same_size
from lowtide.passes.shard.split import Combiner, tensor_arguments

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Signature:
    """With `broadcasts`, an operand may have size 1, or no dimension at all, under a label."""

    operands: Sequence[Labels]
    results: Sequence[Labels]
    combiner: Combiner | None = None
    broadcasts: bool = False


Rule = Callable[[Op], "Signature | None"]
RULES: dict[str, Rule] = {}


def signature_of(op: Op) -> Signature | None:
    if op.name in RULES and not op.traits.pointwise:  # `max` is also the name of a pointwise op
        return RULES[op.name](op)
    return _elementwise(op) if is_pointwise(op) else None


def signs(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _all_but(value: Value, *whole: int) -> list[int | None]:
    whole = tuple(dim % max(value.rank, 1) for dim in whole)
    return [None if dim in whole else dim for dim in range(value.rank)]


def _along(op: Op, *whole: int) -> Signature:
    """Tensors of one rank, which correspond everywhere but along `whole`."""
    operands = [_all_but(value, *whole) for value in tensor_arguments(op)]
    return Signature(operands, [_all_but(value, *whole) for value in op.values])


def _trailing(value: Value, rank: int) -> Labels:
    return range(rank - value.rank, rank)


@signs("expand alias detach full zeros ones empty")
def _elementwise(op: Op) -> Signature:
    rank = op.result.rank
    operands = [_trailing(value, rank) for value in tensor_arguments(op)]
    return Signature(operands, [range(rank)] * len(op.values), broadcasts=True)


@signs("permute")
def _permute(op: Op) -> Signature:
    rank = op.result.rank
    return Signature([range(rank)], [[dim % rank for dim in op.args[1]]])


@signs("t transpose")
def _transpose(op: Op) -> Signature:
    order, (first, second) = list(range(op.result.rank)), op.args[1:] or (0, -1)
    order[first], order[second] = order[second], order[first]
    return Signature([range(len(order))], [order])


@signs("select unbind")
def _select(op: Op) -> Signature:
    labels = _all_but(op.args[0], op.named["dim"])
    return Signature([labels], [[label for label in labels if label is not None]] * len(op.values))


@signs("select_scatter")
def _select_scatter(op: Op) -> Signature:
    labels = _all_but(op.result, op.named["dim"])
    return Signature([labels, [label for label in labels if label is not None]], [labels])


@signs(
    "slice slice_scatter split split_with_sizes cat _softmax _log_softmax _safe_softmax _softmax_backward_data"
    " _log_softmax_backward_data cumsum cumprod logcumsumexp cummax cummin sort topk glu glu_backward"
)
def _along_dim(op: Op) -> Signature | None:
    ranks = {value.rank for value in (*op.operands, *op.values)}
    return _along(op, op.named["dim"]) if len(ranks) == 1 else None


@signs("flip rev roll")
def _along_dims(op: Op) -> Signature:
    return _along(op, *reduced_dims(op))


@signs("constant_pad_nd")
def _pad(op: Op) -> Signature:
    return _along(op, *(-1 - index // 2 for index, amount in enumerate(op.args[1]) if amount != 0))


@signs("gather scatter scatter_add scatter_reduce")
def _indexed_along_dim(op: Op) -> Signature:
    # An index may be smaller than what it indexes, and then their rows do not correspond.
    tensors = [*tensor_arguments(op), op.result]
    uneven = [dim for dim, size in enumerate(op.result.shape) if not all(_has(x, dim, size) for x in tensors)]
    return _along(op, op.named["dim"], *uneven)


def _has(value: Value, dim: int, size: object) -> bool:
    return dim < value.rank and same_size(value.shape[dim], size)


@signs("index_select")
def _index_select(op: Op) -> Signature | None:
    source, dim, index = op.args
    return Signature([_all_but(source, dim), [dim % source.rank][: index.rank]], [range(source.rank)])


@signs("index_add index_copy index_fill")
def _index_update(op: Op) -> Signature:
    labels = _all_but(op.result, op.named["dim"])
    _, index, *source = tensor_arguments(op)
    return Signature([labels, [None] * index.rank, *(labels[: value.rank] for value in source)], [labels])


@signs("embedding")
def _embedding(op: Op) -> Signature:
    rank = op.args[1].rank
    return Signature([[None, rank], range(rank)], [range(rank + 1)])


@signs("index _unsafe_index")
def _index(op: Op) -> Signature | None:
    source, indices = op.args[:2]
    tensors = [index for index in indices if index is not None]
    if any(index.dtype is torch.bool for index in tensors):
        return None
    rank = max(index.rank for index in tensors)
    picked = [("picked", dim) for dim in range(rank)]
    labels = _all_but(source, *(dim for dim, index in enumerate(indices) if index is not None))
    operands: list[Any] = [labels, *(picked[rank - index.rank :] for index in tensors)]
    return Signature(operands, [_indexed_labels(labels, picked)], broadcasts=True)


@signs("index_put _unsafe_index_put")
def _index_put(op: Op) -> Signature | None:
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


@signs("mm addmm bmm baddbmm")
def _matmul(op: Op) -> Signature:
    batch = "b" * (op.result.rank - 2)
    if len(tensor_arguments(op)) == 2:
        return Signature([batch + "mk", batch + "kn"], [batch + "mn"], Combiner.SUM)
    bias = (batch + "mn")[op.result.rank - op.args[0].rank :]
    return Signature([bias, batch + "mk", batch + "kn"], [batch + "mn"], broadcasts=True)


@signs("mv")
def _matrix_vector(op: Op) -> Signature:
    return Signature(["mk", "k"], ["m"], Combiner.SUM)


_COMBINERS = {"sum": Combiner.SUM, "amax": Combiner.MAX, "amin": Combiner.MIN, "any": Combiner.MAX, "all": Combiner.MIN}


@signs(
    "sum nansum mean prod amax amin aminmax max min argmax argmin any all logsumexp linalg_vector_norm var var_mean"
    " std std_mean count_nonzero kthvalue median"
)
def _reduction(op: Op) -> Signature | None:
    source, dims = op.args[0], reduced_dims(op)
    kept = [dim for dim in range(source.rank) if dim not in dims]
    labels = _all_but(source, *dims) if op.result.rank == source.rank else kept
    combiner = _COMBINERS.get(f"a{op.name}" if op.name in ("max", "min") and not op.unpacks else op.name)
    return Signature([range(source.rank)], [labels] * len(op.values), combiner)


@signs("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _norm(op: Op) -> Signature | None:
    source, normalized = op.named["input"], len(op.named["normalized_shape"])
    rows = _all_but(source, *range(-normalized, 0))

    def labels(value: Value) -> Labels:
        return rows if value.rank == source.rank else [None] * value.rank

    if normalized == source.rank:
        return None
    return Signature(list(map(labels, tensor_arguments(op))), list(map(labels, op.values)), Combiner.SUM)


@signs("_euclidean_dist")
def _distances(op: Op) -> Signature | None:
    """Not `_cdist_forward`: it picks its formula by the number of rows, so a shard might round differently."""
    return Signature([["m", None], ["n", None]], ["mn"]) if op.result.rank == 2 else None
