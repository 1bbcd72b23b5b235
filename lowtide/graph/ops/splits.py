"""Split rules: each gives the `Signature` of one call, or None if it cannot be split. `table.py` assigns them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.ops.arguments import reduced_dims, tensor_arguments
from lowtide.graph.ops.record import Combiner, Labels, Signature
from lowtide.graph.sizes import same_size

_NEVER_BY_MATMUL = 2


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


def gather(op: Op) -> Signature:
    """Along `dim`, the result follows the index, and every shard reads the whole source."""
    signature, dim = indexed_along_dim(op), op.named["dim"] % max(1, op.result.rank)
    source, index = signature.operands
    picked = ["picked" if at == dim else label for at, label in enumerate(index)]
    return Signature([source, picked], [picked])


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
    """`_cdist_forward` may pick a matmul by the number of rows, and a shard would then round differently."""
    may_multiply = op.name == "_cdist_forward" and op.named["p"] == 2 and op.named["compute_mode"] != _NEVER_BY_MATMUL
    if may_multiply or any(value.shape[:-2] != op.result.shape[:-2] for value in op.operands):
        return None
    batch = list(range(op.result.rank - 2))
    first, second, pairs = [*batch, "m", None], [*batch, "n", None], [*batch, "m", "n"]
    if op.name == "_cdist_backward":
        return Signature([pairs, first, second, pairs], [first], Combiner.SUM, ignores_zeros=False)
    return Signature([first, second], [pairs])


def stack(op: Op) -> Signature:
    labels = _all_but(op.result, op.named["dim"])
    return Signature([[label for label in labels if label is not None]] * len(op.args[0]), [labels])


def repeat(op: Op) -> Signature:
    labels = [dim if count == 1 else None for dim, count in enumerate(op.args[1])]
    return Signature([labels[len(labels) - op.args[0].rank :]], [labels])


def leading(count: int) -> Callable[[Op], Signature | None]:
    """All but the last `count` dimensions of its first operand are a batch, with which every tensor begins."""

    def rule(op: Op) -> Signature | None:
        tensors, batch = [*tensor_arguments(op), *op.values], op.args[0].shape[:-count]
        if any(value.shape[: len(batch)] != batch for value in tensors):
            return None
        labels = [[*range(len(batch)), *[None] * (value.rank - len(batch))] for value in tensors]
        return Signature(labels[: -len(op.values)], labels[-len(op.values) :])

    return rule


def solving(op: Op) -> Signature | None:
    """Matrices and right-hand sides of unequal ranks broadcast, and then their first dimensions do not correspond."""
    first, *_, last = tensor_arguments(op)
    return leading(2)(op) if first.rank == last.rank else None


def complex_parts(op: Op) -> Signature:
    """`view_as_real` and `view_as_complex`. The real tensor has a last dimension for the two parts."""
    rank = min(op.args[0].rank, op.result.rank)
    operand, result = ([*range(rank), None][: value.rank] for value in (op.args[0], op.result))
    return Signature([operand], [result])


def among_sorted(op: Op) -> Signature:
    """Where each element falls in a sorted row: one that all share, or that of its own row."""
    own = range(op.result.rank)
    row = [*range((op.named.get("boundaries") or op.named["sorted_sequence"]).rank - 1), None]
    tensors = [name for name, value in op.named.items() if isinstance(value, Value)]
    return Signature([own if name == "self" else row for name in tensors], [own])


def trilinear(op: Op) -> Signature:
    """Each list of numbers gives the dimensions that one of its tensors lacks."""
    rank = op.args[0].rank + len(op.args[3])
    labels = [[dim for dim in range(rank) if dim not in {x % rank for x in lacks}] for lacks in op.args[3:7]]
    return Signature(labels[:3], labels[3:], Combiner.SUM)


def summed_products(op: Op) -> Signature:
    return Signature(["mn"[2 - op.args[0].rank :], "bmk", "bkn"], ["mn"], broadcasts=True)


def unfold(op: Op) -> Signature | None:
    labels = _all_but(op.args[0], op.named["dimension"])
    return Signature([labels], [[*labels, None]]) if labels else None


def convolution(op: Op) -> Signature:
    """A second derivative makes a weight's gradient with a kernel as large as an image, and the batch as channels."""
    signature, (image, kernel, bias) = samples(1)(op), op.args[:3]
    is_plain = bias is None and op.named["groups"] == 1 and not op.named["transposed"]
    if is_plain and all(type(size) is int for size in op.result.shape[2:]) and _is_larger(kernel, op.result):
        rest = [None] * (image.rank - 2)
        return replace(signature, operands=[["b", "c", *rest], [None, "c", *rest]])
    return signature


def _is_larger(kernel: Value, result: Value) -> bool:
    return all(type(own) is not int or own > size for own, size in zip(kernel.shape[2:], result.shape[2:], strict=True))


def alignments(op: Op) -> Signature:
    """`lowtide::bounded_ctc_loss` and its backward. Unpadded labels stay whole, found by their `starts`."""

    def labels(value: Value) -> Labels:
        if value.rank == 3:
            return [None, "b", None]
        return [None] if value is op.named["targets"] and value.rank == 1 else ["b", None][: value.rank]

    return Signature(list(map(labels, tensor_arguments(op))), list(map(labels, op.values)))


def summed_writes(op: Op) -> Signature | None:
    """An accumulating write into zeros, as in an embedding's backward. The caller must know that they are zeros."""
    base, indices, values = op.args[0], op.named["indices"], op.named["values"]
    if not op.named.get("accumulate", True) or any(index is None or index.dtype is torch.bool for index in indices):
        return None
    rank = max(index.rank for index in indices)
    written = [*range(rank), *[None] * (base.rank - len(indices))]
    if values.rank != len(written):
        return None
    mask = [written[len(written) - op.named["mask"].rank :]] if "mask" in op.named else []
    operands = [[None] * base.rank, *mask, *(range(rank - index.rank, rank) for index in indices), written]
    return Signature(operands, [[None] * base.rank], Combiner.SUM, broadcasts=True)


def summed_along_dim(op: Op) -> Signature | None:
    """`index_add` or `scatter_add` into zeros, split along its indices."""
    base, index, source = tensor_arguments(op)
    if not base.rank or source.rank != base.rank or index.rank != (1 if op.name == "index_add" else base.rank):
        return None
    terms = ["n" if label is None else None for label in _all_but(source, op.named["dim"])]
    return Signature(
        [[None] * base.rank, ["n"] if index.rank == 1 else terms, terms], [[None] * base.rank], Combiner.SUM
    )


def embedding_backward(op: Op) -> Signature | None:
    rows = list(range(op.args[1].rank))
    return None if op.named["scale_grad_by_freq"] else Signature([[*rows, None], rows], [[None, None]], Combiner.SUM)


def _by_sample(values: Sequence[Value], is_batched: Callable[[int, Value], bool]) -> list[Labels]:
    """The first dimension of some tensors is the batch."""
    return [["b" if dim == 0 and is_batched(at, x) else None for dim in range(x.rank)] for at, x in enumerate(values)]


def samples(operands: int, results: int = 1) -> Callable[[Op], Signature]:
    """The first few operands and results have the batch. The others are weights and their gradients."""

    def rule(op: Op) -> Signature:
        batched = op.results[:results]
        given = _by_sample(tensor_arguments(op), lambda at, _: at < operands)
        return Signature(given, _by_sample(op.values, lambda _, value: value in batched), Combiner.SUM)

    return rule


def frozen_batch_norm(op: Op) -> Signature | None:
    """With running statistics it treats each sample alone. Its forward also returns two empty tensors."""
    if "train" not in op.named:
        return replace(samples(1)(op), combiner=None, private_results=True)
    return None if op.named["train"] else samples(2)(op)


def images(op: Op) -> Signature:
    """The first dimension holds the samples, or else the channels of one image. Either are independent."""
    return Signature(_by_sample(tensor_arguments(op), lambda *_: True), _by_sample(op.values, lambda *_: True))


def attention(op: Op) -> Signature | None:
    """Tensors of fewer than three dimensions are the kernel's seeds, or else a mask that all samples share."""
    if op.named["query"].rank != 4 or ((mask := op.named.get("attn_mask")) and mask.rank == 3):
        return None
    operands, results = (_by_sample(each, lambda _, x: x.rank > 2) for each in (tensor_arguments(op), op.values))
    is_backward = op.name.endswith("backward")  # its unsplit result would be a shared bias's gradient
    return Signature(operands, results, private_results=not is_backward)


def sized_as_result(name: str) -> Callable[[Op], Op]:
    return lambda op: op.with_arguments(**{name: list(op.result.shape)})


def sized_as_batch(op: Op) -> Op:
    return op.with_arguments(N=op.args[0].shape[0])
