"""Whether a call is linear in some operands. Passes use this to move a zero or a factor through it."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.graph.ir import Graph, Op, Value, leaves
from lowtide.graph.kinds import is_zeros
from lowtide.graph.ops import info


def is_linear(graph: Graph, op: Op, varies: Callable[[Value], bool]) -> bool:
    """Whether scaling the operands that `varies` picks by one number scales every result by that number."""
    if op.is_ordered or op.writes or not all(value.is_floating for value in op.values):
        return False
    if op.is_view:
        return op.args[0].dtype == op.result.dtype
    if op.kwargs.get("rounding_mode") or op.kwargs.get("reduce"):
        return False
    arguments = list(op.named.values()) if op.named else list(op.args)
    varying = {index for index, argument in enumerate(arguments) if _holds(argument, varies)}
    for group in _groups(op):
        terms = [leaf for index in group for leaf in leaves(arguments[index]) if leaf is not None]
        if varying <= set(group) and all(_holds(term, varies) or is_zeros(graph, term) for term in terms):
            return True
    return False


def _groups(op: Op) -> tuple[tuple[int, ...], ...]:
    """A convolution's weight gradient, if it is made alone, is also linear in the image."""
    is_weight_gradient = op.name == "convolution_backward" and list(op.named["output_mask"]) == [False, True, False]
    return info(op).linear + ((1,),) * is_weight_gradient


def _holds(argument: object, varies: Callable[[Value], bool]) -> bool:
    return any(isinstance(leaf, Value) and varies(leaf) for leaf in leaves(argument))
