"""A backward that adds into existing `.grad`s as it goes, instead of returning a second set of gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.graph.ir import Graph, Op, call
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code

aten = torch.ops.aten


def adding_into(backward: Graph, positions: Sequence[int]) -> Graph:
    """The outputs at `positions` become None, and are added to as many more inputs."""
    totals, outputs = [], list(backward.outputs)
    last_touch = {backward.root(x): op for op in backward.ops if not op.is_view for x in (*op.operands, *op.values)}
    after: dict[Op | None, list[Op]] = {}
    for position in positions:
        gradient, outputs[position] = outputs[position], None
        totals.append(gradient.like(name=f"grad_{position}"))
        # The driver runs these. Inductor would gather them at the end, with every gradient waiting.
        addition = call(aten.add_.Tensor, totals[-1], gradient, result=totals[-1].like())
        after.setdefault(last_touch.get(backward.root(gradient)), []).append(addition)
    ops = [*(each for op in backward.ops for each in (op, *after.get(op, ()))), *after.get(None, ())]
    return without_dead_code(ordered(backward.but(inputs=(*backward.inputs, *totals), ops=ops, outputs=outputs)))
