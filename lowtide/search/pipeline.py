"""The passes, in the order that the search runs them."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.options import Options
from lowtide.passes.defer_output import defer_output
from lowtide.passes.factors import keep_factors
from lowtide.passes.offload import offload
from lowtide.passes.recompute.exposure import copy_exposed
from lowtide.passes.recompute.tiers import recompute
from lowtide.passes.reuse import reuse
from lowtide.passes.schedule import schedule
from lowtide.passes.shard.in_place import results_over_operands
from lowtide.passes.shard.propose import shard, shard_losses
from lowtide.passes.stream.propose import stream
from lowtide.proposals import Pass
from lowtide.rewrites.accumulators import accumulate
from lowtide.rewrites.chains import fuse_chain
from lowtide.rewrites.contract import contract
from lowtide.rewrites.fold import fold_broadcast, fold_gradient
from lowtide.rewrites.sites import everywhere


@dataclass(frozen=True)
class Stage:
    """A `forced` stage runs only under `shard_size`, and then its proposals replace the candidates before it.

    The proposal of a `required` stage is taken whatever it costs, since an option asked for it. Those of a
    `ladder` are slower and slower, so the search stops climbing where that no longer pays. An `enabling` stage
    may raise the peak and the time a little, for a later stage to lower the peak.
    """

    rule: str
    propose: Pass
    forced: bool = False
    required: bool = False
    ladder: bool = False
    enabling: bool = False

    def applies(self, options: Options) -> bool:
        return options.allows(self.rule) and not (self.forced and options.shard_size is None)


# Identities on the graph as it was traced. Each stage's first proposal that costs nothing is taken.
EARLY: tuple[Stage, ...] = (
    Stage("fold_gradient", everywhere("fold_gradient", fold_gradient)),
    Stage("fold_broadcast", everywhere("fold_broadcast", fold_broadcast)),
    Stage("contract", everywhere("contract", contract)),
    Stage("defer_output", defer_output, enabling=True),
)

# Trades of time for memory. Every proposal joins the pool that the budget chooses from.
BRANCHING: tuple[Stage, ...] = (
    Stage("stream", stream),
    Stage("shard", shard_losses, forced=True),
    Stage("shard", shard),
    Stage("shard", shard),
    Stage("recompute", recompute, ladder=True),
    Stage("shard", shard),
    Stage("keep_factors", keep_factors),
)

# Orders and writes in place, taken like the early stages. They finish each candidate before it is judged.
LATE: tuple[Stage, ...] = (
    Stage("accumulate", accumulate),
    Stage("fuse_chain", fuse_chain),
    Stage("schedule", schedule),
    Stage("offload", offload, required=True),
    Stage("copy_exposed", copy_exposed, required=True),
    Stage("reuse", reuse),
    Stage("reuse", results_over_operands),
)
