"""A backward that the plan did not foresee, and that seldom runs: one for other tangents, or for an infinite one.

`defer_scale` relies on f(s) = s * f(1), which holds only for a finite s. A mask in f gives 0 whatever s is, but
otherwise s * 0 is NaN.
"""

from __future__ import annotations

from dataclasses import replace

from lowtide.compat.threads import with_callers_settings
from lowtide.execute.codegen import Runnable
from lowtide.execute.driver import runnable
from lowtide.graph.ir import Graph
from lowtide.options import Options
from lowtide.search.planner import plan


@with_callers_settings
def lean_backward(backward: Graph, original: Graph, options: Options) -> Runnable | None:
    """`backward` is an unrewritten one of `original`. None if it cannot keep to a byte budget."""
    # It is not worth compiling. It gets the lowest peak, so that it is not the one step that runs out of memory.
    disable = frozenset({*options.disable, "defer_scale", "defer_output"})
    lean = replace(options, budget="min", executor="aten", shard_size=None, arena=False, offload=None, disable=disable)
    planned = plan(backward, lean)
    held = {*original.inputs, *(value for value in backward.inputs if planned.graph.users[value])}
    peak = sum(map(backward.nbytes, held)) + planned.estimate.working
    return None if isinstance(options.budget, int) and peak > options.budget else runnable(planned.graph, lean)
