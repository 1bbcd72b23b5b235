"""Given how one of an op's tensors is tiled, works out how all its other tensors must be."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from lowtide.compat.schemas import OpOverload
from lowtide.graph.cached import remembered
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_reshape, is_zeros
from lowtide.graph.ops import info
from lowtide.graph.ops.record import Labels, Signature
from lowtide.graph.sizes import Shape, Size, dense_strides, product, quotient, same_size
from lowtide.passes.loops.lookups import place_lookup
from lowtide.passes.loops.online import place_log_sum_exp
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling, tensor_arguments
from lowtide.passes.loops.windows import place_slice

aten = torch.ops.aten


def placements_of(graph: Graph, op: Op, value: Value, tiling: Tiling) -> Iterator[Placement]:
    """The ways in which `op` can run in a loop if its operand or result `value` has `tiling`, the plainest first."""
    if not isinstance(op.target, OpOverload) or op.is_ordered or op.writes or not all(x.dtype for x in op.operands):
        return
    index = [*tensor_arguments(op), *op.values].index(value)
    known, reshapes = _known_placements(op), only_reshapes(graph, op)
    if (key := (index, tiling, reshapes)) not in known:
        known[key] = _place_reshape(op, index, tiling) if reshapes else _place(op, index, tiling)
    if placement := known[key]:
        yield placement
    # Each shard of a scatter into zeros gives a term of the result.
    rule = info(op).split_into_zeros
    if rule and is_zeros(graph, op.args[0]) and (placement := _place_by_signature(op, rule(op), index, tiling)):
        yield placement


def only_reshapes(graph: Graph, op: Op) -> bool:
    """`as_strided` does, if it covers all of a contiguous tensor in order."""
    if op.target is not aten.as_strided.default:
        return is_reshape(op)
    source = op.args[0]
    maker = graph.producer.get(source)
    covers_it = maker and not maker.is_view and not op.named["storage_offset"] and source.numel == op.result.numel
    return bool(covers_it) and all(x.has_strides(dense_strides(x.shape)) for x in (source, op.result))


@remembered
def _known_placements(op: Op) -> dict[Hashable, Placement | None]:
    """Candidates share most of their ops, and ask the same questions about them."""
    return {}


def _place(op: Op, index: int, tiling: Tiling) -> Placement | None:
    """`index` counts the op's tensor arguments first, and then its results."""
    rule = info(op).split
    if placement := rule and _place_by_signature(op, rule(op), index, tiling):
        return placement
    if tiling.outer != 1:
        return None
    return place_slice(op, index, tiling) or place_lookup(op, index, tiling) or place_log_sum_exp(op, index, tiling)


def _place_by_signature(op: Op, signature: Signature | None, index: int, tiling: Tiling) -> Placement | None:
    if signature is None:
        return None
    own = [*signature.operands, *signature.results][index]
    sizes = {own[dim]: tiling.shape[dim] for dim in tiling.dims}
    if None in sizes:
        return None
    operands: list[Tiling | None] = []
    for value, labels in zip(tensor_arguments(op), signature.operands, strict=True):
        if not any(label in sizes and size != 1 for label, size in zip(labels, value.shape, strict=True)):
            operands.append(None)
            continue
        shape, labels = _broadcast(value, labels, sizes, signature) if signature.broadcasts else (value.shape, labels)
        operands.append(_matching(shape, labels, sizes, tiling))
        if operands[-1] is None:
            return None
    results: list[Tiling | Combiner | None] = []
    for value, labels in zip(op.values, signature.results, strict=True):
        is_reduced = not any(label in sizes for label in labels)
        if is_reduced and signature.private_results:
            results.append(None)
            continue
        result = signature.combiner if is_reduced else _matching(value.shape, labels, sizes, tiling)
        # The rows outside a window are masked, and the mask must keep them out of a partial result.
        if result is None or value.dtype is None or (is_reduced and tiling.window and not signature.ignores_zeros):
            return None
        results.append(result)
    return Placement(tuple(operands), tuple(results))


def _broadcast(
    value: Value, labels: Labels, sizes: dict[Hashable, object], signature: Signature
) -> tuple[Shape, Labels]:
    """An operand's shape and labels after broadcasting over all tiled dimensions, as a mask over time alone needs."""
    shape, whole = value.shape, list(signature.results[0])
    if not set(sizes) <= set(labels) and list(labels) == whole[len(whole) - len(labels) :]:
        shape, labels = (1,) * (len(whole) - len(shape)) + shape, whole
    return tuple(sizes.get(label, size) for label, size in zip(labels, shape, strict=True)), labels


def _matching(shape: Shape, labels: Sequence[Hashable], sizes: dict[Hashable, object], like: Tiling) -> Tiling | None:
    if not set(sizes) <= set(labels):
        return None
    dims = tuple(map(list(labels).index, sizes))
    agree = all(same_size(shape[dim], size) for dim, size in zip(dims, sizes.values(), strict=True))
    return replace(like, shape=shape, dims=dims) if agree else None


def _place_reshape(op: Op, index: int, tiling: Tiling) -> Placement | None:
    """Carry a tiling through a reshape. Each run of adjacent tiled dimensions must be whole dimensions on both sides.

    The last run may end within a dimension, the rest of which is then its `inner`. Rows that lie in one dimension may
    also begin within it.
    """
    other = (op.result if index == 0 else op.args[0]).shape
    edges, runs = [product(other[:dim]) for dim in range(len(other) + 1)], _runs(tiling)
    dims: list[int] = []
    inner: Size = 1
    outer: Size = 1
    for first, last in runs:
        begin, end = product((*tiling.shape[:first], tiling.outer)), product(tiling.shape[: last + 1])
        end = quotient(end, tiling.inner) if last == tiling.dim else end
        start = max(at for at, edge in enumerate(edges) if quotient(begin, edge) is not None)
        stop = next((at for at, edge in enumerate(edges) if quotient(edge, end) is not None), None)
        if stop is None or start >= stop or quotient(end, edges[stop - 1]) is None:
            return None
        outer, inner = quotient(begin, edges[start]), quotient(edges[stop], end)
        if inner != 1 and (tiling.window or last != tiling.dim):
            return None
        if outer != 1 and (tiling.window or len(runs) > 1 or stop - start > 1):
            return None
        dims += (dim for dim in range(start, stop) if other[dim] != 1)
    regrouped = Tiling(other, tuple(dims), tiling.window, inner, outer)
    return Placement((tiling,), (regrouped,)) if index == 0 else Placement((regrouped,), (tiling,))


def _runs(tiling: Tiling) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for dim in tiling.dims:
        follows = runs and runs[-1][1] < dim and all(size == 1 for size in tiling.shape[runs[-1][1] + 1 : dim])
        runs.append((runs.pop()[0] if follows else dim, dim))
    return runs
