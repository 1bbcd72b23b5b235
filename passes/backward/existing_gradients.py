"""A backward that adds into existing `.grad`s as it goes, instead of returning a second set of gradients."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.graph.intrinsics import ACCUMULATE
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.host.results import on_its_device


def adding_into(backward: Graph, positions: Sequence[int]) -> Graph:
    """Add the gradients at `positions` into `.grad`, and return None in their place.

    The graph gets one more input for each of them: the leaf's `AccumulateGrad` node.
    """
    nodes, outputs = [], list(backward.outputs)
    last_touch = {backward.root(x): op for op in backward.ops if not op.is_view for x in (*op.operands, *op.values)}
    after: dict[Op | None, list[Op]] = {}
    for position in positions:
        gradient, outputs[position] = on_its_device(backward, outputs[position]), None
        nodes.append(Value(f"accumulator_{position}"))
        # The driver runs the addition. Inductor would move them all to the end, and hold every gradient until then.
        addition = Op(ACCUMULATE, (nodes[-1], gradient), {}, ())
        after.setdefault(last_touch.get(backward.root(gradient)), []).append(addition)
    ops = [*(each for op in backward.ops for each in (op, *after.get(op, ()))), *after.get(None, ())]
    return without_dead_code(ordered(backward.but(inputs=(*backward.inputs, *nodes), ops=ops, outputs=outputs)))
