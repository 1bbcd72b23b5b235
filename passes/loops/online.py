"""Computes a softmax across shards in one loop instead of two.

    sum(exp(x - c))  =  exp(logsumexp(x) - c)        for any c that is constant along the sum

On the left, c is a maximum, which takes a whole loop to find. On the right, each shard's part can be combined as it
arrives. The logarithm is kept in float64, because its absolute error becomes the sum's relative error. It is kept as
two terms, the largest x and the rest. Added together, the rest would be lost in a row that a mask has filled with
`finfo.min`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import reduced_dims
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.loops.tiling import Combiner, Placement, Tiling
from lowtide.proposals import Context
from lowtide.target.devices import target_of

if TYPE_CHECKING:
    from lowtide.passes.loops.body import Body
    from lowtide.passes.loops.wide.region import Region

aten = torch.ops.aten


def _log_sum_exp(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The logarithm as two terms, the largest element and the rest, stacked along a new last dimension."""
    largest = x.amax(list(dims), keepdim=True)
    rest = (x - _finite(largest)).exp().sum(list(dims), keepdim=True).double().log()
    return torch.stack([largest.double(), rest], -1)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    largest = torch.maximum(a[..., 0], b[..., 0])
    shift = _finite(largest)
    return torch.stack([largest, torch.logaddexp(_minus(a, shift), _minus(b, shift))], -1)


def _minus(terms: Tensor, shift: Tensor) -> Tensor:
    return terms.select(-1, 0) - shift + terms.select(-1, 1)


def _finite(x: Tensor) -> Tensor:
    return torch.where(x.isinf(), 0, x)


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("log_sum_exp(Tensor x, int[] dims) -> Tensor")
_library.impl("log_sum_exp", _log_sum_exp, "CompositeExplicitAutograd")
_library.define("log_add_exp(Tensor a, Tensor b) -> Tensor")
_library.impl("log_add_exp", _log_add_exp, "CompositeExplicitAutograd")
LOG_SUM_EXP, LOG_ADD_EXP = torch.ops.lowtide.log_sum_exp.default, torch.ops.lowtide.log_add_exp.default


def with_online_sums(region: Region, context: Context) -> Graph:
    """Apply the identity to each such sum across the region's shards. Returns the same graph if there is none."""
    graph, replacements = region.graph, {}
    for op, placement in region.placements.items():
        if (
            op.target is aten.sum.dim_IntList
            and placement.results == (Combiner.SUM,)
            and (found := _shifted(graph, op))
        ):
            (x, shift), dims = found, list(reduced_dims(op))
            builder = context.builder(op.origin)
            total = builder.trace(lambda x, c, dims: _minus(LOG_SUM_EXP(x, dims), c).exp().to(x.dtype), x, shift, dims)
            builder.define(op.result, builder.trace(torch.reshape, total, op.result.shape))
            replacements[op] = builder.ops
    return without_dead_code(graph.replacing(replacements)) if replacements else graph


def _shifted(graph: Graph, total: Op) -> tuple[Value, Value] | None:
    power = graph.producer.get(total.args[0])
    difference = graph.producer.get(power.args[0]) if power and power.target is aten.exp.default else None
    if difference is None or difference.target is not aten.sub.Tensor or difference.named["alpha"] != 1:
        return None
    x, shift = difference.args
    if not (isinstance(x, Value) and isinstance(shift, Value) and x.shape == difference.result.shape):
        return None
    is_exact = x.dtype == shift.dtype == total.result.dtype and x.dtype in (torch.float32, torch.float64)
    is_constant = shift.rank == x.rank and all(shift.shape[dim] == 1 for dim in reduced_dims(total))
    return (x, shift) if is_exact and is_constant and target_of(x.device).has_float64 else None


def place_log_sum_exp(op: Op, index: int, tiling: Tiling) -> Placement | None:
    def emit(body: Body, op: Op, shards: Sequence[Value]) -> Value:
        return body.builder.trace(_log_sum_exp, shards[0], op.args[1])

    is_across = op.target is LOG_SUM_EXP and index == 0 and set(tiling.dims) <= set(op.args[1])
    return Placement((tiling,), (Combiner.LOG_SUM,), emit) if is_across else None
