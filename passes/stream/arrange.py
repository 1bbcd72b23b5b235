"""Puts the ops in streamed order: first what the terms share, then one term at a time, and then the rest."""

from __future__ import annotations

from collections import defaultdict

import torch

from lowtide.graph.intrinsics import fence
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides
from lowtide.passes.stream.terms import LATE, Terms, addends, is_last_addition, reach

aten = torch.ops.aten


def streamed(terms: Terms, *, eagerly: bool) -> Graph:
    """Reorder the graph so that each term adds its gradients into the accumulators before the next term starts.

    With `eagerly`, each gradient is added as soon as it is made. Otherwise the additions come at the term's end, so
    that the term can be one segment.
    """
    graph = terms.graph
    rank = {term: index for index, term in enumerate(terms.members)}
    replacements: dict[Op, list[Op]] = {}
    starts: list[Op] = []
    additions: dict[Op | None, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if terms.term.get(op) == LATE and is_last_addition(graph, op) and op.result.numel != 1:
            parts = sorted(addends(graph, op), key=lambda value: _turn(terms, rank, value))
            if len({terms.of(part) for part in parts} & rank.keys()) > 1:
                ops = replacements[op] = _accumulation(op.result, parts, graph)
                starts += ops[:2]
                for part, addition in zip(parts, ops[2:], strict=False):
                    additions[graph.producer.get(graph.base(part))].append(addition)
    fences = [fence() for _ in range(len(rank) + 1)]
    wish = [*_shared(terms, rank), *starts, fences[0]]
    for ops, end in zip(terms.members.values(), fences[1:], strict=True):
        # Terms often differ only in scalar arithmetic, such as their weights. Leave it for later, unless the term needs
        # it, so that the terms can share compiled code.
        ops = [op for op in ops if not _is_scalar(op)]
        added = [additions.get(op, []) for op in ops]
        if eagerly:
            wish += [*(each for op, after in zip(ops, added, strict=True) for each in (op, *after)), end]
        else:
            wish += [*ops, *(addition for after in added for addition in after), end]
    result = graph.replacing(replacements)
    result = without_dead_code(result.but(ops=[*result.ops, *fences]))
    return ordered(result, [op for op in wish if op in result.position])


def _turn(terms: Terms, rank: dict[int, int], value: Value) -> tuple[int, int]:
    maker = terms.graph.producer.get(terms.graph.base(value))
    return rank.get(terms.of(value) or LATE, len(rank)), terms.graph.position[maker] if maker else -1


def _accumulation(total: Value, parts: list[Value], graph: Graph) -> list[Op]:
    """Add `parts` into `total` in place. It starts from zeros, so that the first term's code equals the others'."""
    stride = dense_strides(total.shape, total.layout(graph.sizes))
    options = {"dtype": total.dtype, "device": total.device}
    ops = [
        call(aten.empty_strided.default, list(total.shape), list(stride), **options, result=total.like(stride=stride))
    ]
    ops.append(call(aten.zero_.default, ops[-1].result, result=ops[-1].result.like()))
    for part in parts:
        ops.append(call(aten.add_.Tensor, ops[-1].result, part, result=ops[-1].result.like()))
    return [*ops, call(aten.alias.default, ops[-1].result, result=total)]


def _shared(terms: Terms, rank: dict[int, int]) -> list[Op]:
    graph = terms.graph
    needed_by = reach(graph, {op: 1 << rank[term] for op, term in terms.term.items() if term in rank})
    free = [op for op in graph.ops if op not in terms.term and op in needed_by]
    return [op for op in free if needed_by[op].bit_count() > 1 or (_is_scalar(op) and op.operands)]


def _is_scalar(op: Op) -> bool:
    return not op.is_ordered and all(value.numel == 1 for value in (*op.operands, *op.values))
