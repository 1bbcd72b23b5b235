"""A frozen weight that is stored as small codes is made whole for each matmul, and never kept for backward."""

from __future__ import annotations

from collections.abc import Collection

import torch

from lowtide.compat.schemas import OpOverload
from lowtide.graph.intrinsics import Constant
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy


def mark_dequantising(graph: Graph, frozen: Collection[int]) -> frozenset[int]:
    """Put those ops under a checkpoint. Returns which of the inputs at `frozen` they read."""
    weights = {graph.inputs[at]: at for at in frozen if graph.inputs[at] not in graph.written}
    sources: dict[Value, frozenset[Value]] = {value: frozenset([value]) for value in weights}
    for op in filter(_is_plain, graph.ops):
        if all(value in sources for value in op.operands):
            sources |= dict.fromkeys(op.values, frozenset().union(*(sources[value] for value in op.operands)))
    factors = {graph.base(value) for op in graph.ops if is_heavy(op) for value in op.operands}
    whole = [value for value in factors if value in sources and _is_larger(value, sources[value])]
    for op in graph.ancestors(whole):
        op.checkpointed = not isinstance(op.target, Constant)
    return frozenset(weights[source] for value in whole for source in sources[value])


def _is_plain(op: Op) -> bool:
    return isinstance(op.target, (OpOverload, Constant)) and not (is_heavy(op) or op.is_ordered or op.writes)


def _is_larger(value: Value, sources: Collection[Value]) -> bool:
    is_static = all(isinstance(each.numel, int) for each in (value, *sources))
    return is_static and any(map(_holds_codes, sources)) and value.nbytes({}) > sum(x.nbytes({}) for x in sources)


def _holds_codes(value: Value) -> bool:
    """Not a mask, labels, or a 16-bit queue of features, which a caller may well change before backward."""
    return value.dtype not in (None, torch.bool) and (value.nbytes({}) == value.numel or value.dtype is torch.int32)
