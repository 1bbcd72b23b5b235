"""Given how one of an op's tensors is split, works out how all its other tensors must be split."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

from lowtide.compat.schemas import OpOverload
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_reshape
from lowtide.graph.ops import info
from lowtide.graph.ops.record import Labels, Signature
from lowtide.graph.sizes import Shape, Size, product, quotient, same_size
from lowtide.passes.loops.lookups import place_lookup
from lowtide.passes.loops.online import place_log_sum_exp
from lowtide.passes.loops.tiling import Combiner, Placement, Split, tensor_arguments
from lowtide.passes.loops.windows import place_slice

# A cache, since candidates share most of their ops and ask the same questions about them.
_known: WeakKeyDictionary[Op, dict[tuple[int, Split], Placement | None]] = WeakKeyDictionary()


def place(op: Op, index: int, split: Split) -> Placement | None:
    """How `op` runs in a loop if its tensor number `index` has `split`, or None if it cannot.

    `index` counts the op's tensor arguments first, and then its results.
    """
    known = _known.setdefault(op, {})
    if (index, split) not in known:
        known[index, split] = _place(op, index, split)
    return known[index, split]


def place_into_zeros(op: Op, index: int, split: Split) -> Placement | None:
    """The same for a scatter whose first operand is known to be zeros. Each shard then gives a term of the result."""
    signature = rule(op) if (rule := info(op).split_into_zeros) else None
    return _place_by_signature(op, signature, index, split) if signature else None


def _place(op: Op, index: int, split: Split) -> Placement | None:
    tensors = [*tensor_arguments(op), *op.values]
    if not isinstance(op.target, OpOverload) or op.is_ordered or op.writes or not all(x.dtype for x in tensors):
        return None
    if is_reshape(op):
        return _place_reshape(op, index, split)
    signature = rule(op) if (rule := info(op).split) else None
    placement = signature and _place_by_signature(op, signature, index, split)
    return (
        placement
        or place_slice(op, index, split)
        or place_lookup(op, index, split)
        or place_log_sum_exp(op, index, split)
    )


def _place_by_signature(op: Op, signature: Signature, index: int, split: Split) -> Placement | None:
    own = [*signature.operands, *signature.results][index]
    sizes = {own[dim]: split.shape[dim] for dim in split.dims}
    if None in sizes:
        return None
    operands: list[Split | None] = []
    for value, labels in zip(tensor_arguments(op), signature.operands, strict=True):
        if not any(label in sizes and size != 1 for label, size in zip(labels, value.shape, strict=True)):
            operands.append(None)
            continue
        shape, labels = _broadcast(value, labels, sizes, signature) if signature.broadcasts else (value.shape, labels)
        operands.append(_matching(shape, labels, sizes, split))
        if operands[-1] is None:
            return None
    results: list[Split | Combiner] = []
    for value, labels in zip(op.values, signature.results, strict=True):
        is_reduced = not any(label in sizes for label in labels)
        result = signature.combiner if is_reduced else _matching(value.shape, labels, sizes, split)
        # The rows outside a window are masked, and the mask must keep them out of a partial result.
        if result is None or (is_reduced and split.window and not signature.ignores_zeros):
            return None
        results.append(result)
    return Placement(tuple(operands), tuple(results))


def _broadcast(
    value: Value, labels: Labels, sizes: dict[Hashable, object], signature: Signature
) -> tuple[Shape, Labels]:
    """An operand's shape and labels after broadcasting over all split dimensions, as a mask over time alone needs."""
    shape, whole = value.shape, list(signature.results[0])
    if not set(sizes) <= set(labels) and list(labels) == whole[len(whole) - len(labels) :]:
        shape, labels = (1,) * (len(whole) - len(shape)) + shape, whole
    return tuple(sizes.get(label, size) for label, size in zip(labels, shape, strict=True)), labels


def _matching(shape: Shape, labels: Sequence[Hashable], sizes: dict[Hashable, object], like: Split) -> Split | None:
    if not set(sizes) <= set(labels):
        return None
    dims = tuple(map(list(labels).index, sizes))
    agree = all(same_size(shape[dim], size) for dim, size in zip(dims, sizes.values(), strict=True))
    return Split(shape, dims, like.window, like.inner) if agree else None


def _place_reshape(op: Op, index: int, split: Split) -> Placement | None:
    """Carry a split through a reshape. Each run of adjacent split dimensions must be whole dimensions on both sides.

    Only the last may end within a dimension, the rest of which then belongs to each row.
    """
    other = (op.result if index == 0 else op.args[0]).shape
    edges = [product(other[:dim]) for dim in range(len(other) + 1)]
    dims: list[int] = []
    inner: Size = 1
    for first, last in _runs(split):
        begin, end = product(split.shape[:first]), product(split.shape[: last + 1])
        end = quotient(end, split.inner) if last == split.dim else end
        start = next((at for at, edge in enumerate(edges) if same_size(edge, begin)), None)
        stop = next((at for at, edge in enumerate(edges) if quotient(edge, end) is not None), None)
        if start is None or stop is None or start >= stop or quotient(end, edges[stop - 1]) is None:
            return None
        if (inner := quotient(edges[stop], end)) != 1 and (split.window or last != split.dim):
            return None
        dims += (dim for dim in range(start, stop) if other[dim] != 1)
    regrouped = Split(other, tuple(dims), split.window, inner)
    source, result = (split, regrouped) if index == 0 else (regrouped, split)
    return Placement((source,), (result,), lambda body, op, shards: body.reshaped(shards[0], op.result, result))


def _runs(split: Split) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for dim in split.dims:
        follows = runs and runs[-1][1] < dim and all(size == 1 for size in split.shape[runs[-1][1] + 1 : dim])
        runs.append((runs.pop()[0] if follows else dim, dim))
    return runs
