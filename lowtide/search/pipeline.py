"""The stages, in the order that the search runs them.

The passes listed here depend on each other's order. Any other file in `rewrites/` or `passes/` registers its own stage,
which runs ahead of those in its group.
"""

from __future__ import annotations

import importlib
import pkgutil

from lowtide import passes, rewrites
from lowtide.passes.defer_output import defer_output
from lowtide.passes.factors import keep_factors
from lowtide.passes.host.propose import offload
from lowtide.passes.loops.batch.layer import layers_in_parts
from lowtide.passes.loops.batch.queries import mask_runs
from lowtide.passes.loops.in_place import results_over_operands
from lowtide.passes.loops.skip.propose import skip_rows
from lowtide.passes.loops.wide.propose import shard, shard_losses
from lowtide.passes.recompute.exposure import copy_exposed
from lowtide.passes.recompute.tiers import recompute
from lowtide.passes.reuse import reuse
from lowtide.passes.schedule import schedule
from lowtide.passes.stream.propose import stream
from lowtide.passes.volumes import direct_convolutions
from lowtide.stages import Stage, fixed_stages

# Identities on the graph as it was traced. Each stage's first proposal that costs nothing is taken.
EARLY = fixed_stages(
    "early",
    Stage("defer_output", defer_output, enabling=True),
)

# Trades of time for memory. Every proposal joins the pool that the budget chooses from.
BRANCHING = fixed_stages(
    "branching",
    Stage("stream", stream, interleaves=True),
    Stage("shard", shard_losses, forced=True),
    Stage("shard", shard),
    Stage("shard", shard),
    Stage("recompute", recompute, ladder=True),
    Stage("shard", shard),
    Stage("parts", layers_in_parts),
    Stage("keep_factors", keep_factors),
)

# Orders and writes in place, taken like the early stages. They finish each candidate before it is judged.
LATE = fixed_stages(
    "late",
    Stage("mask_runs", mask_runs),
    Stage("direct_convolutions", direct_convolutions),
    Stage("skip_rows", skip_rows, required=True),
    Stage("schedule", schedule),
    Stage("copy_exposed", copy_exposed, required=True),
    Stage("offload", offload, required=True),
    Stage("reuse", reuse),
    Stage("reuse", results_over_operands),
)

for _package in (rewrites, passes):
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
