"""Float32 sums in a CPU's generated kernels, taken in float64.

ATen's `sum` adds in a cascade. Generated code adds one term after another, with several times the error.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import reduced_dims
from lowtide.graph.sizes import is_symbolic, product

aten = torch.ops.aten

_FEW_TERMS = 8
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)


def with_wide_sums(ops: Sequence[Op]) -> list[Op]:
    powers = {op.result for op in ops if op.target is aten.exp.default}
    return [op.but(target=_wide(op.target)) if _needs_more_bits(op, powers) else op for op in ops]


def _needs_more_bits(op: Op, powers: set[Value]) -> bool:
    if op.target not in _SUMS or op.result.device.type != "cpu":
        return False
    terms, dims = op.args[0], reduced_dims(op)
    count = product(terms.shape[dim] for dim in dims)
    # ATen's own softmax adds its row as generated code does, and most of a loss's time goes there.
    is_softmax = terms in powers and dims == (terms.rank - 1,) and terms.rank > 1
    is_long = is_symbolic(count) or count > _FEW_TERMS
    return terms.dtype == op.result.dtype == torch.float32 and is_long and not is_softmax


@cache  # equal segments must have equal targets to share their code
def _wide(reduce: Any) -> Any:
    return lambda *args, **kwargs: reduce(*args, **kwargs | {"dtype": torch.float64}).float()
