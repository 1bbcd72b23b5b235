"""Chooses the matmuls that may be summed over shards in their own 16-bit type, with no float32 accumulator.

cuBLAS does the same within one matmul, unless the user forbids it. Each shard rounds the running sum, so there must be
few shards, and the loss must not make their contributions cancel. The data can still make them cancel, and the result
then fails the comparison with eager. That is why the user has to ask for this rule.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Value
from lowtide.graph.kinds import PRODUCTS, is_product
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.wide.region import Wide
from lowtide.target.devices import target_of

# With 12, a plain cross-entropy's largest error can exceed twice eager's plus one rounding.
MOST_SHARDS = 8


def short_sums(region: Wide, phases: Sequence[Phase]) -> list[Value]:
    graph, (phase, *later) = region.graph, phases
    sums = [op.result for op in phase.ops if op.target in PRODUCTS and region.placements[op].is_sum]
    sums = [value for value in sums if value in phase.stored and _is_allowed(value) and _stays_short(graph, value)]
    # With a second loop or a weight for each row, the rows' gradients may cancel, as in a preference loss.
    return sums if sums and not later and not _weighs_its_rows(region, phase) else []


def _is_allowed(value: Value) -> bool:
    switches = torch.backends.cuda.matmul
    if target_of(value.device).is_cpu:
        return False
    if value.dtype is torch.bfloat16:
        return bool(switches.allow_bf16_reduced_precision_reduction)
    return value.dtype is torch.float16 and bool(switches.allow_fp16_reduced_precision_reduction)


def _stays_short(graph: Graph, gradient: Value) -> bool:
    """Whether the weight is 16-bit too. Under autocast it is float32, and its gradient needs float32's accuracy."""
    return {value.dtype for value in graph.inputs if value.numel == gradient.numel} == {gradient.dtype}


def _weighs_its_rows(region: Wide, phase: Phase) -> bool:
    """Whether the caller gives each row a floating-point weight, such as an advantage. Matmul factors do not count."""
    graph = region.graph
    read = [(op, value, tiling) for op in phase.ops for value, tiling in region.operands(op)]
    by_row = [x for op, x, tiling in read if tiling and not is_product(op) and not region.flows(x, tiling)]
    factors = {graph.base(value) for op in phase.ops if is_product(op) for value in op.operands}
    pending, seen = [value for value in by_row if graph.base(value) not in factors], set()
    while pending:
        if (value := pending.pop()) not in seen and value.is_floating and value.numel != 1:
            if (maker := graph.producer.get(value)) is None or maker.target is CUT:
                return True
            seen.add(value)
            pending += maker.operands
    return False
