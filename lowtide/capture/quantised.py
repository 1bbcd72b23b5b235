"""A frozen weight that is stored in a smaller form is made whole for each matmul, and never kept for backward."""

from __future__ import annotations

from collections.abc import Collection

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
    if not sources or not all(isinstance(each.numel, int) for each in (value, *sources)):
        return False
    is_packed = any(each.dtype and value.dtype and each.dtype != value.dtype for each in sources)
    return is_packed and value.nbytes({}) > sum(each.nbytes({}) for each in sources)
