"""Which ops are linear in which operands. Passes prove with this that a zero or a factor can be moved through."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.graph.ir import Graph, Op, Value, leaves
from lowtide.graph.kinds import is_zeros

# For each op, the groups of argument positions that it is linear in, one group at a time.
_GROUPS: dict[str, tuple[tuple[int, ...], ...]] = {}


def _linear(names: str, *groups: tuple[int, ...]) -> None:
    _GROUPS.update(dict.fromkeys(names.split(), groups))


_linear(
    "neg sum mean cumsum clone _to_copy convert_element_type div gather index _unsafe_index index_select repeat flip"
    " rev roll tril triu cat stack _unsafe_masked_index",
    (0,),
)
_linear("add sub rsub slice_scatter select_scatter diagonal_scatter as_strided_scatter", (0, 1))
_linear("mul mm bmm mv dot", (0,), (1,))
_linear("addmm baddbmm addcmul", (0, 1), (0, 2))
_linear("fma", (0, 2), (1, 2))
_linear("where", (1, 2))
_linear("copy", (1,))
_linear("masked_fill constant_pad_nd index_put _unsafe_index_put", (0, 2))
_linear("scatter scatter_add index_add _unsafe_masked_index_put_accumulate", (0, 3))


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
    # Autograd's own formulas take the gradient first, and are linear in it.
    derivative = getattr(op.target, "namespace", "") == "aten" and op.name.endswith(("_backward", "_backward_data"))
    for group in _GROUPS.get(op.name, ((0,),) if derivative else ()):
        terms = [leaf for index in group for leaf in leaves(arguments[index])]
        if varying <= set(group) and all(_holds(term, varies) or is_zeros(graph, term) for term in terms):
            return True
    return False


def _holds(argument: object, varies: Callable[[Value], bool]) -> bool:
    return any(isinstance(leaf, Value) and varies(leaf) for leaf in leaves(argument))
