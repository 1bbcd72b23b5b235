"""Writes out the last part of a batch after its loop, so that each gradient is finished in the middle of backward.

A loop finishes all its sums at once. If it runs in forward, the last part's backward moves past the cut.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lowtide.graph.intrinsics import PART, SETTLE, Loop, cut_of, eager_reads_of
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import CASTS, is_heavy
from lowtide.graph.order import ordered
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.graph.tiles import Tiles
from lowtide.graph.transfers import waits_for
from lowtide.passes.recompute.exposure import Exposure, with_exposed_copied
from lowtide.policy import policy

aten = torch.ops.aten


def with_last_part_written_out(graph: Graph, steady: frozenset[int]) -> Graph | None:
    """None if no loop finishes most gradients. The result's sizes are those of `with_last_rows`.

    The inputs at `steady` do not change before backward, so it may cast them again, as autocast does, without a copy.
    """
    sources, cut = graph.ancestors(graph.returned), cut_of(graph)
    loops = [op for op in graph.ops if op in sources and _makes_most_gradients(graph, op)]
    if not cut or not loops or not _is_plain(loops[-1].target):
        return None
    op = loops[-1]
    sums = tuple(value.like() for value in op.values)
    shorter = op.but(target=replace(op.target, leaves_last=True), results=sums)
    part = _last_part(op.target, (*op.args, *sums))
    settled = [call(SETTLE, early, result=final) for early, final in zip(sums, op.values, strict=True)]
    graph = graph.replacing({op: [shorter, *part, *settled]})
    graph = graph.but(sizes=with_last_rows(shorter.target, graph.sizes))
    if graph.position[cut] < graph.position[shorter]:
        return graph
    needed = ordered(graph, [cut])
    forward = set(needed.ops[: needed.position[cut]])
    turn = max((graph.position[each] for each in (shorter, *part) if each in forward), default=graph.position[shorter])
    early = graph.ops[: turn + 1]
    graph = ordered(graph, [*early, *waits_for(graph, early), *_lookups(graph, part), cut])
    if reads := eager_reads_of(cut):
        cast = {graph.root(each.args[0]) for each in part if each.target in CASTS}
        indirect = reads.indirect | {at for at in steady if graph.inputs[at] in cast}
        kwargs = {**cut.kwargs, "eager_reads": replace(reads, indirect=indirect)}
        graph = graph.replacing({cut: [cut.but(kwargs=kwargs)]})
    return with_exposed_copied(graph)


def with_last_rows(loop: Loop, sizes: Sizes) -> Sizes:
    return {**sizes, loop.symbol: loop.last_rows(evaluate(loop.extent, sizes))}


def _makes_most_gradients(graph: Graph, op: Op) -> bool:
    """A loop over one layer or over the head has the rest of backward after it anyway."""
    if isinstance(op.target, Tiles):
        return False
    if not isinstance(loop := op.target, Loop) or loop.symbol == PART:
        return isinstance(loop, Loop)
    sums = [value for value, kind in zip(op.values, loop.results, strict=False) if kind.dim is None]
    is_deep = sum(not value.is_vector for value in sums) >= policy().fewest_matmuls
    return is_deep and 2 * sum(map(graph.nbytes, sums)) > sum(map(graph.nbytes, graph.returned))


def _lookups(graph: Graph, ops: Sequence[Op]) -> Iterator[Op]:
    """Those that take a few rows of a table that the caller may change. The rows are less to keep than a copy."""
    exposure = Exposure(graph)
    for op in (op for op in ops if op.values and not (op.is_view or is_heavy(op) or op.target in CASTS or op.writes)):
        tables = [value for value in op.operands if value.is_floating]
        is_smaller = sum(map(graph.nbytes, op.values)) < sum(map(graph.nbytes, tables))
        if is_smaller and all(exposure.needs_copy(value, to_repeat=False) for value in tables):
            yield op


def _is_plain(loop: Loop) -> bool:
    return not loop.done and loop.skipped is None and all(result.over is None for result in loop.results)


def _last_part(loop: Loop, tensors: tuple[Value, ...]) -> list[Op]:
    renamed: dict[Value, Value] = {}
    slices, start = [], loop.extent - loop.symbol
    dims = (*loop.dims, *(result.dim for result in loop.results))
    for inner, whole, dim in zip(loop.body.inputs, tensors, dims, strict=True):
        renamed[inner] = whole if dim is None else inner.like()
        if dim is not None:
            slices.append(call(aten.slice.Tensor, whole, dim, start, loop.extent, result=renamed[inner]))
    cut = {op.result for op in slices}
    ops = [op.copied(renamed) for op in loop.body.ops]
    # Generated code would write the whole of a tensor to change one slice.
    return [*slices, *(op.but(interpreted=True) if cut.intersection(op.writes) else op for op in ops)]
