"""Reading an op's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.graph.cached import remembered
from lowtide.graph.ir import Op, Value, leaves


@remembered
def tensor_arguments(op: Op) -> Sequence[Value]:
    """Unlike `op.operands`, this keeps repeats, since `x @ x.T` needs `x` in two ways."""
    return [leaf for leaf in leaves((op.args, dict(op.kwargs))) if isinstance(leaf, Value)]


def reduced_dims(op: Op) -> tuple[int, ...]:
    """The dimensions of its first operand that an op works along. A `dim` that is None or empty means all of them."""
    dims, rank = op.named.get("dim", op.named.get("dims")), op.args[0].rank
    if isinstance(dims, int):
        dims = [dims]
    return tuple(sorted(dim % rank for dim in dims)) if dims and rank else tuple(range(rank))
