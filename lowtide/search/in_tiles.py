"""The search from a graph whose convolutions run on tiles. Each way of tiling it is one root."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy

from lowtide.cost.estimate import Model
from lowtide.graph.ir import Graph
from lowtide.graph.layers.unfold import unfolded
from lowtide.graph.sizes import symbols_in
from lowtide.graph.tiles import Tiles
from lowtide.graph.validate import validate
from lowtide.passes.loops.space.lookups import LOOKUPS
from lowtide.passes.loops.space.propose import has_large_images, in_tiles
from lowtide.passes.recompute.baseline import partitioned
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.search.beam import Search
from lowtide.search.folding import Folding
from lowtide.search.log import log
from lowtide.search.pick import Goal, has_wishes, pick
from lowtide.search.tuning import Setting, settings
from lowtide.units import size_text


def search_in_tiles(whole: Search, pool: Sequence[Setting]) -> Search | None:
    """None if the graph has no large images, or if what tiles must keep is not clearly below the `pool`'s plans."""
    options, context, graph = whole.options, whole.context, whole.rewritten.graph
    if not options.allows("tiles") or options.shard_size is not None or not has_large_images(graph):
        return None
    if options.arena:
        context.refuse("tiles", "an arena cannot serve loops over tiles", hint="arena=False may need less memory")
        return None
    # What stopped the other loops is no news in a plan that has tiles.
    context = context.with_refusals([each for each in context.refusals if each.rule not in ("shard", "parts")])
    flat, seconds = unfolded(graph), whole.baseline.seconds
    to_beat = (
        whole.baseline.working if has_wishes() else policy().tiles_gain * pick(pool, Goal(), whole.baseline).working
    )
    proposals = list(in_tiles(flat, context, to_beat, seconds, (whole.slowdown - 1) * seconds))
    log.info("%d ways of tiling keep less than %s whole, in the time allowed", len(proposals), size_text(int(to_beat)))
    return _InTiles(whole, context, flat, proposals) if proposals else None


class _InTiles(Search):
    def __init__(self, whole: Search, context: Context, original: Graph, proposals: Sequence[Proposal]) -> None:
        folding, rewrites = Folding(proposals[0].graph, None), whole.rewritten.rewrites
        super().__init__(folding, context, whole.slowdown, whole.baseline, rewrites)
        self.original, self.proposals = original, proposals

    def conditions(self) -> list[Any]:
        """A lookup's halo was found from its indices, so it is right only for the sizes that they were computed for."""
        loops = [op for each in self.proposals for op in each.graph.ops if isinstance(op.target, Tiles)]
        looking = [op for op in loops if any(each.name in LOOKUPS for each in op.target.body.ops)]
        symbols = symbols_in(size for op in looking for value in op.operands for size in value.shape[1:] or value.shape)
        return [sympy.Eq(symbol, self.model.sizes[symbol]) for symbol in sorted(symbols, key=str)]

    def finalists(self, setting: Setting, exact: Model, limits: Sequence[int]) -> list[Setting]:
        """Only one size of tile is compiled. If that misses a limit, smaller ones make up for what the model missed."""
        found = super().finalists(setting, exact, limits)
        guesses = settings(setting.candidate, self.model, None, {})
        while limits and (excess := min(each.peak for each in found) - limits[0]) > 0:
            if not (leaner := [each for each in guesses if each.peak <= setting.peak - excess]):
                break
            setting = max(leaner, key=lambda each: each.peak)
            found += super().finalists(setting, exact, limits)
        return found

    def finished(self, chosen: Setting, exact: Model) -> Candidate:
        best = super().finished(chosen, exact)
        saved = self.baseline.peak - best.estimate.peak - sum(each.saved for each in best.rewrites)
        rewrites = (replace(each, saved=saved) if each.rule == "tiles" else each for each in best.rewrites)
        return replace(best, rewrites=tuple(rewrites))

    def as_traced(self) -> list[Setting]:
        return []

    def _roots(self) -> list[Candidate]:
        for proposal in self.proposals:
            validate(proposal.graph, self.original)
        return [
            self._candidate(partitioned(each.graph, self.context), (*self.rewritten.rewrites, *each.rewrites))
            for each in self.proposals
        ]
