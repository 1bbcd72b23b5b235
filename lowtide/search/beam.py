"""One search: it runs the pipeline on a small beam of candidates, from one root."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from lowtide.cost.estimate import Estimate, Model
from lowtide.graph.intrinsics import CUT, Turn
from lowtide.graph.ir import Graph, Op
from lowtide.graph.layers.runs import EntangledError
from lowtide.graph.layers.unfold import unfolded
from lowtide.graph.validate import InvalidGraphError, validate
from lowtide.passes.host.overlap import with_transfers_overlapped
from lowtide.passes.host.propose import with_hosted_moved
from lowtide.passes.recompute.baseline import partitioned
from lowtide.passes.recompute.exposure import with_exposed_copied
from lowtide.policy import NARROW, changed_policy, policy
from lowtide.progress import Progress
from lowtide.proposals import Candidate, Context, Pass, Proposal
from lowtide.remarks import Rewrite
from lowtide.search.folding import Folding, has_no_loop_in_a_layer, is_one_chain, loops_only_outside_layers
from lowtide.search.interpret import with_small_segments_interpreted
from lowtide.search.log import log, log_points
from lowtide.search.pick import Goal, best_trade, has_wishes, pick
from lowtide.search.pipeline import BRANCHING, EARLY, LATE, Stage
from lowtide.search.tuning import Form, Setting, settings


class Search:
    """`explore` gives a pool of settings, none of which depends on a budget. `finalists` makes one ready to run.

    It looks for plans within `slowdown` times the time of `baseline`, by default its own graph's. `rewrites` are those
    that made its graph.
    """

    def __init__(
        self,
        folding: Folding,
        context: Context,
        slowdown: float,
        baseline: Estimate | None = None,
        rewrites: tuple[Rewrite, ...] = (),
    ) -> None:
        graph, shorter = folding.original, folding.shorter
        self.original, self.folding, self.context, self.slowdown = graph, folding, context, slowdown
        self.options, self.model = context.options, context.model
        self.traced = shorter if is_one_chain(shorter) else graph
        self.rewritten = self._candidate(self.traced, rewrites)  # with the early stages, once those have run
        self.first = self._candidate(partitioned(self.traced, context), rewrites)
        moved = with_hosted_moved(self.first.graph, self.options.executor) if graph.hosting else None
        self.baseline = baseline or (self.model.estimate(moved) if moved else self.first.estimate)
        self.forms: dict[Graph, Sequence[Form]] = {}
        self.drafts: dict[Candidate, Candidate] = {}
        self.divisible: dict[Candidate, tuple[Callable[[float], Proposal], Candidate]] = {}
        self.before_folding: dict[Candidate, Candidate] = {}
        self.folds_late = self.traced is not shorter
        self.sound: set[Op] = set()
        self.tried: set[tuple[Pass, Candidate]] = set()

    @cached_property
    def start(self) -> list[Setting]:
        """The settings of the graph before any branching stage."""
        return [setting for root in self._roots() for setting in self._settings(self._folded(root))]

    def explore(self, bar: Progress) -> list[Setting]:
        bar.expect(len(BRANCHING))
        pool = self.start
        ops = min(len(each.candidate.graph.ops) for each in pool)
        log.info("%s search of %d ops", "a narrow" if ops > policy().large_graph else "a", ops)
        with changed_policy(**NARROW if ops > policy().large_graph else {}):
            for _, same in groupby(BRANCHING):
                for turn, stage in enumerate(same):
                    pool = self._branch(stage, pool) if turn < policy().rounds else pool
                    bar.advance(stage.rule)
        log_points(logging.INFO, f"every stage has run, and left {len(pool)} plans", pool, self.baseline.seconds)
        return pool + self.fallback

    @cached_property
    def fallback(self) -> list[Setting]:
        """The graph as traced stays a choice, in case an enabling stage's rise is never repaid."""
        has_risen = min(self.drafts[each.candidate].estimate.peak for each in self.start) > self.first.estimate.peak
        return self.as_traced() if has_risen else []

    def as_traced(self) -> list[Setting]:
        return self._settings(self._folded(self.first)) if self.options.shard_size is None else []

    def finished(self, chosen: Setting, exact: Model) -> Candidate:
        best = self._retuned(chosen.candidate, chosen, exact)
        validate(best.graph, self.original)
        return best

    def late_stages(self) -> Sequence[Stage]:
        return LATE

    def conditions(self) -> list[Any]:
        """What this search assumed of the sizes, beyond what its context's scope knows."""
        return []

    def leanest(self, pool: Sequence[Setting]) -> Setting:
        """Time only keeps it from a last halving of the shard that gains a few bytes."""
        return best_trade(pool, self.baseline, policy().lean_exchange_rate, self.slowdown)

    def in_between(self, whole: Setting, limit: int) -> list[Setting]:
        """Bisect for the least share of the proposal behind `whole` that still keeps to `limit`."""
        if (divisible := self.divisible.get(self.drafts[whole.candidate])) is None:
            return []
        (partly, parent), lowest = divisible, whole.peak
        found: list[Setting] = []
        low, high = 0.0, 1.0
        for _ in range(policy().bisections):
            share = (low + high) / 2
            tried = self._settings(self._applied(partly(share), parent))
            # A smaller share with a lower peak is passed over, or a higher budget could end below a lower one.
            if fitting := [each for each in tried if lowest <= each.peak <= limit]:
                found, lowest, high = found + fitting, min(each.peak for each in fitting), share
            else:
                low = share
        return found

    def finalists(self, setting: Setting, exact: Model, limits: Sequence[int]) -> list[Setting]:
        """The settings of a candidate as it will run, by the `exact` model. `limits` are those of a byte budget."""
        candidate = self._retuned(setting.candidate, setting, self.model)
        graph = candidate.graph
        if self.options.executor == "inductor":
            graph = with_small_segments_interpreted(graph, candidate.estimate, self.model)
        flat = self._written_out(graph)
        candidate = Candidate(flat, exact.estimate(flat), candidate.rewrites)
        if flat is not graph:
            self._check_composed_peak(graph, candidate)
        # Transfers overlap the work around them, unless a byte budget has no room for the tensors that then wait.
        graph = with_transfers_overlapped(flat, candidate.estimate, self.options.executor)
        if graph is not flat:
            overlapped = Candidate(graph, exact.estimate(graph), candidate.rewrites)
            found = settings(overlapped, exact, self.options.shard_size, self.forms)
            if not limits or any(each.peak <= limits[0] for each in found):
                return found
        return settings(candidate, exact, self.options.shard_size, self.forms)

    def _written_out(self, graph: Graph) -> Graph:
        if not graph.stacks:
            return graph
        # Ports hide from the passes that a layer reads one of the caller's tensors.
        flat = with_exposed_copied(unfolded(graph))
        try:
            validate(flat, self.original)
        except InvalidGraphError as error:
            raise EntangledError(error) from error
        return flat

    def _check_composed_peak(self, folded: Graph, written_out: Candidate) -> None:
        """The search chose by the folded graph's peak. Compiled code may differ from it, so models are compared."""
        most = policy().composed_error * self.model.estimate(folded).working
        if written_out.estimate.working > most and self.model.estimate(written_out.graph).working > most:
            raise EntangledError("the layers together need more memory than their body predicts")

    def _folded(self, candidate: Candidate) -> Candidate:
        """Chains are folded before the search starts. This folds the terms of a loss."""
        if not self.folds_late or (graph := self.folding.folded(candidate.graph)) is candidate.graph:
            return candidate
        shorter = self._candidate(graph, candidate.rewrites)
        self.before_folding[shorter] = candidate
        return shorter

    def _roots(self) -> list[Candidate]:
        """The local rewrites come before the division into forward and backward, which copies what they match."""
        plain, roots = self.rewritten, []
        for rewritten in self._through(EARLY, plain):
            root = self.first
            if rewritten is not plain:
                self.rewritten = rewritten
                divided = self._candidate(partitioned(rewritten.graph, self.context), rewritten.rewrites)
                rise = max(0, rewritten.estimate.peak - plain.estimate.peak)  # an enabling stage's
                root = divided if divided.estimate.peak <= self.first.estimate.peak + rise else root
            roots.append(root)
        return list(dict.fromkeys(roots))

    def _branch(self, stage: Stage, pool: list[Setting]) -> list[Setting]:
        """Add the stage's proposals for the most promising candidates."""
        added: list[Setting] = []
        for parent in self._beam(stage, pool) if stage.applies(self.options) else ():
            if (stage.propose, parent) not in self.tried:
                self.tried.add((stage.propose, parent))
                rungs = map(self._settings, self._drafts(stage, parent))
                for rung in self._climb(rungs) if stage.ladder else rungs:
                    log_points(logging.DEBUG, f"{stage.rule} proposes", rung, self.baseline.seconds)
                    added += rung
        return added if added and stage.forced else pool + added

    def _drafts(self, stage: Stage, parent: Candidate) -> Iterator[Candidate]:
        if stage.interleaves:
            return map(self._folded, self._interleaved(stage, self.before_folding.get(parent, parent)))
        return self._proposals(stage, parent)

    def _interleaved(self, stage: Stage, parent: Candidate) -> Iterator[Candidate]:
        """The steps of a folded chain may look like terms. They run one after another already."""
        with suppress(EntangledError):
            yield from self._proposals(stage, parent)

    def _climb(self, rungs: Iterator[list[Setting]]) -> Iterator[list[Setting]]:
        """Up to the first that is too slow, or that holds clearly more than the one before."""
        lowest = math.inf
        for rung in rungs:
            yield rung
            peak, seconds = min(each.peak for each in rung), min(each.seconds for each in rung)
            if (is_slow := seconds > self.slowdown * self.baseline.seconds) or peak > policy().clearly_more * lowest:
                log.info(
                    "recomputing stops at a plan that %s", "is too slow" if is_slow else "holds more than the last"
                )
                return
            lowest = min(lowest, peak)

    def _beam(self, stage: Stage, pool: list[Setting]) -> list[Candidate]:
        """The parents for a stage, which are spread along the frontier so far."""
        quick = partial(
            best_trade, unrewritten=self.baseline, rate=policy().quick_exchange_rate, slowdown=policy().quick_slowdown
        )
        best = [quick(pool), self.leanest(pool)]
        # In a folded graph each rewrite of the body is a long stride, so the middle of the frontier is far from both.
        if best[0].candidate.graph.stacks:
            best.append(pick(pool, Goal(), self.baseline))
        # Sharding only the head gains little while the layers' activations hide it, and much once they are recomputed.
        if stage.ladder and (head_only := [each for each in pool if loops_only_outside_layers(each.candidate.graph)]):
            best.append(quick(head_only))
        # The same holds for the parts of a layer, which gain little unless the whole layer is recomputed.
        if stage.rule == "parts" and (plain := [each for each in pool if has_no_loop_in_a_layer(each.candidate.graph)]):
            best = [self.leanest(plain), min(plain, key=lambda each: (_saved(each.candidate), each.peak))]
        kept = sorted(best, key=lambda each: each.peak)[: policy().parents]
        picks = {self.drafts[setting.candidate]: setting for setting in best if setting in kept}
        return [self._retuned(draft, setting, self.model) for draft, setting in picks.items()]

    def _settings(self, draft: Candidate) -> list[Setting]:
        """Score a candidate after the late stages, but keep searching from the draft, which has no writes in place."""
        found = []
        for finished in self._through(self.late_stages(), draft):
            self.drafts[finished] = draft
            found += settings(finished, self.model, self.options.shard_size, self.forms)
        return found

    def _through(self, stages: Sequence[Stage], candidate: Candidate) -> list[Candidate]:
        """The candidate with each stage's free rewrites, and if that differs, with those that cost time as well."""
        free = lean = candidate
        for stage in stages:
            if lean is free:
                free, lean = self._improved(stage, free)
            else:
                free, lean = self._improved(stage, free)[0], self._improved(stage, lean)[1]
        return list(dict.fromkeys([free, lean]))

    def _improved(self, stage: Stage, candidate: Candidate) -> tuple[Candidate, Candidate]:
        """With the stage's first proposal that is free, and with its first that is free or lowers the peak."""
        old, trade = candidate.estimate, None
        for proposed in self._proposals(stage, candidate):
            new = proposed.estimate
            most = old.peak + (policy().advance * old.working if stage.enabling else 0)
            is_timely = stage.enabling or new.seconds <= old.seconds * policy().free_slowdown
            if stage.required or (new.peak <= most and is_timely):
                return proposed, trade or proposed
            pays = (1 + policy().tie) * new.working < old.working and new.seconds <= self.slowdown * old.seconds
            if trade is None and (pays or (has_wishes() and new.peak <= old.peak)):
                trade = proposed
        return candidate, trade or candidate

    def _proposals(self, stage: Stage, candidate: Candidate) -> Iterator[Candidate]:
        if stage.applies(self.options):
            for proposal in stage.propose(candidate, self.context):
                yield self._applied(proposal, candidate)

    def _applied(self, proposal: Proposal, parent: Candidate) -> Candidate:
        validate(proposal.graph, self.folding.source_of(proposal.graph), self.sound)
        estimate = self.model.estimate(proposal.graph)
        credited = [replace(each, saved=parent.estimate.peak - estimate.peak) for each in proposal.rewrites[:1]]
        candidate = Candidate(proposal.graph, estimate, (*parent.rewrites, *credited, *proposal.rewrites[1:]))
        if proposal.partly:
            self.divisible[candidate] = proposal.partly, parent
        return candidate

    def _candidate(self, graph: Graph, rewrites: tuple[Rewrite, ...] = ()) -> Candidate:
        return Candidate(graph, self.model.estimate(graph), rewrites)

    def _retuned(self, candidate: Candidate, setting: Setting, model: Model) -> Candidate:
        """With the setting's rows. What that saves is credited to the sharding that saved the most."""
        graph = setting.applied_to(candidate.graph)
        if graph is candidate.graph:
            return candidate
        estimate, rewrites = model.estimate(graph), list(candidate.rewrites)
        if shards := [each for each in rewrites if each.rule == "shard"]:
            main = max(shards, key=lambda each: each.saved)
            rewrites[rewrites.index(main)] = replace(main, saved=main.saved + candidate.estimate.peak - estimate.peak)
        return Candidate(graph, estimate, tuple(rewrites))


def _saved(candidate: Candidate) -> int:
    """The bytes that are live as backward begins."""
    estimate = candidate.estimate
    turns = (at for at, op in enumerate(estimate.ops) if op.target is CUT or isinstance(op.target, Turn))
    return next((estimate.live[at] for at in turns), estimate.working)
