"""The backward for a gradient that is infinite or NaN, in a plan that deferred it.

f(s) = s * f(1) holds only for a finite s: a mask in f gives 0 whatever s is, and s * 0 is NaN.
"""

from __future__ import annotations

from dataclasses import replace

from lowtide.execute.codegen import Runnable
from lowtide.execute.driver import runnable
from lowtide.graph.ir import Graph
from lowtide.options import Options
from lowtide.search.planner import plan


def undeferred(backward: Graph, original: Graph, options: Options) -> Runnable | None:
    """`backward` is the unrewritten one of `original`. None if it cannot keep to a byte budget."""
    # It seldom runs, so it is not worth compiling, and it should not be the step that runs out of memory.
    disable = frozenset({*options.disable, "defer_scale", "defer_output"})
    lean = replace(options, budget="min", executor="aten", shard_size=None, arena=False, disable=disable)
    planned = plan(backward, lean)
    held = {*original.inputs, *(value for value in backward.inputs if planned.graph.users[value])}
    peak = sum(map(backward.nbytes, held)) + planned.estimate.working
    return None if isinstance(options.budget, int) and peak > options.budget else runnable(planned.graph, lean)
