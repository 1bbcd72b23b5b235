"""Writing a pointwise result into the buffer of an operand that dies there."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.compat.schemas import OpOverload, in_place_variant
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.ownership import Ownership
from lowtide.passes.context import Candidate, Context, Proposal, summary

_COMMUTATIVE = ("add", "mul")


def reuse(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    ownership = Ownership(graph)
    replacements = {}
    for op in graph.ops:
        if not (op.traits.pointwise and isinstance(op.target, OpOverload)) or op.is_ordered or len(op.results) != 1:
            continue
        for args in _orders(op) if (variant := in_place_variant(op.target)) else ():
            if _fits(op, args[0], ownership) and (context.options.executor == "aten" or _rescales(graph, op, args[0])):
                replacements[op] = [op.but(target=variant, args=args)]
                break
    if replacements:
        sites = [(f"{op.name} writes over its operand", op.origin) for op in replacements]
        yield Proposal(graph.replacing(replacements), [summary("reuse", sites)])


def _orders(op: Op) -> list[tuple[object, ...]]:
    swaps = op.name in _COMMUTATIVE and len(op.args) == 2 and op.named.get("alpha", 1) == 1
    return [op.args, op.args[::-1]] if swaps else [op.args]


def _fits(op: Op, operand: object, ownership: Ownership) -> bool:
    result = op.result
    if not isinstance(operand, Value) or result.numel == 1:
        return False
    same_type = (operand.shape, operand.dtype, operand.device) == (result.shape, result.dtype, result.device)
    return same_type and operand.has_strides(result.stride) and ownership.can_overwrite(operand, op)


def _rescales(graph: Graph, op: Op, operand: object) -> bool:
    """Inductor reuses buffers by itself. A factor on what the driver accumulated is not worth a kernel."""
    assert isinstance(operand, Value)
    maker = graph.producer[graph.base(operand)]
    is_accumulated = isinstance(maker.target, Loop) or bool(maker.writes)
    return is_accumulated and op.name == "mul" and all(x is operand or x.numel == 1 for x in op.operands)
