"""One search: it runs the pipeline on a small beam of candidates, and lets the budget choose at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.graph.intrinsics import CUT, Turn
from lowtide.graph.ir import Graph, Op
from lowtide.graph.layers.runs import EntangledError
from lowtide.graph.layers.unfold import unfolded
from lowtide.graph.validate import InvalidGraphError, validate
from lowtide.passes.host.overlap import with_transfers_overlapped
from lowtide.passes.recompute.baseline import partitioned
from lowtide.passes.recompute.exposure import with_exposed_copied
from lowtide.policy import policy
from lowtide.progress import Progress
from lowtide.proposals import Candidate, Context, Pass, Proposal
from lowtide.remarks import Rewrite
from lowtide.search.folding import Folding, has_no_loop_in_a_layer, is_one_chain, loops_only_outside_layers
from lowtide.search.interpret import with_small_segments_interpreted
from lowtide.search.objective import Objective
from lowtide.search.pipeline import BRANCHING, EARLY, LATE, Stage
from lowtide.search.tuning import Form, Setting, settings


class Search:
    """`explore` gives a pool of settings, and `finish` makes the best of them ready to run."""

    def __init__(self, folding: Folding, context: Context, footprint: Footprint | None, bar: Progress) -> None:
        graph, shorter = folding.original, folding.shorter
        self.original, self.folding, self.context, self.bar = graph, folding, context, bar
        self.options, self.model = context.options, context.model
        self.traced = self.rewritten = shorter if is_one_chain(shorter) else graph
        self.early: tuple[Rewrite, ...] = ()
        self.has_branched = False
        self.forms: dict[Graph, Sequence[Form]] = {}
        self.unrewritten = self.first = self._candidate(partitioned(self.traced, context))
        self.objective = Objective(self.options.budget, self.unrewritten.estimate)
        self.exact = Model(self.options.executor, graph.sizes, footprint, bounded=self.model.bounded)
        self.drafts: dict[Candidate, Candidate] = {}
        self.divisible: dict[Candidate, tuple[Callable[[float], Proposal], Candidate]] = {}
        self.before_folding: dict[Candidate, Candidate] = {}
        self.folds_late = self.traced is not shorter
        self.sound: set[Op] = set()
        self.tried: set[tuple[Pass, Candidate]] = set()

    def explore(self) -> list[Setting]:
        self.bar.expect(len(BRANCHING))
        start = self._start()
        pool = self._settings(self._folded(start))
        budget = self.options.budget
        fits = isinstance(budget, int) and self.options.shard_size is None and pool[0].peak <= budget
        fits = fits and self.finalists(pool[0])[0].peak <= budget  # type: ignore[operator]
        is_tiny = (
            budget is None
            and self.options.shard_size is None
            and pool[0].candidate.estimate.working < policy().tiny_bytes
        )
        self.has_branched = not (fits or is_tiny)
        for stage in BRANCHING if self.has_branched else ():
            pool = self._branch(stage, pool)
        pool += self._as_traced(start)
        return pool + self._in_between(pool, budget) if isinstance(budget, int) else pool

    def _as_traced(self, start: Candidate) -> list[Setting]:
        """The unrewritten graph stays a choice, in case an enabling stage's rise is never repaid."""
        return self.as_traced() if start.estimate.peak > self.first.estimate.peak else []

    def as_traced(self) -> list[Setting]:
        return self._settings(self._folded(self.first)) if self.options.shard_size is None else []

    def finish(self, pool: list[Setting]) -> Candidate:
        best = self._finished(self._final(pool))
        validate(best.graph, self.original)
        return best

    def late_stages(self) -> Sequence[Stage]:
        return LATE

    def conditions(self) -> list[Any]:
        """What this search assumed of the sizes, beyond what its context's scope knows."""
        return []

    def _finished(self, chosen: Setting) -> Candidate:
        return self._retuned(chosen.candidate, chosen, self.exact)

    def _in_between(self, pool: list[Setting], budget: int) -> list[Setting]:
        """Bisect for the least share of a proposal that still meets the budget."""
        fitting = [each for each in pool if each.peak <= budget and self.drafts[each.candidate] in self.divisible]
        if not fitting:
            return []
        whole = self.objective.best(fitting).candidate
        partly, parent = self.divisible[self.drafts[whole]]
        lowest = min(each.peak for each in fitting if each.candidate is whole)
        found: list[Setting] = []
        low, high = 0.0, 1.0
        for _ in range(policy().bisections):
            share = (low + high) / 2
            tried = self._settings(self._applied(partly(share), parent))
            # A smaller share with a lower peak is passed over, or a higher budget could end below a lower one.
            if lowest <= (peak := min(each.peak for each in tried)) <= budget:
                found, lowest, high = found + tried, peak, share
            else:
                low = share
        return found

    def _final(self, pool: list[Setting]) -> Setting:
        """Compiled code may need more than its estimate. Then a byte budget moves on to the next best candidate."""
        budget, checked = self.options.budget, []
        while True:
            chosen = self.objective.best(pool)
            checked += self.finalists(chosen)
            pool = [setting for setting in pool if setting.candidate is not chosen.candidate]
            best = self.objective.best(checked)
            if self._has_lost(best):
                return min(best, *self.finalists(self.as_traced()[0]), key=lambda each: each.peak)
            if not isinstance(budget, int) or best.peak <= budget or chosen.peak > budget or not pool:
                return best

    def _has_lost(self, best: Setting) -> bool:
        """Whether its compiled code needs more than the graph was predicted to need before any rewrite."""
        can_go_back = self.first is self.unrewritten and self.options.shard_size is None
        return (
            can_go_back
            and bool(best.candidate.rewrites)
            and best.peak > policy().clearly_more * self.first.estimate.peak
        )

    def finalists(self, setting: Setting) -> list[Setting]:
        """The settings of a candidate as it will run."""
        candidate = self._retuned(setting.candidate, setting, self.model)
        graph = candidate.graph
        if self.options.executor == "inductor":
            graph = with_small_segments_interpreted(graph, candidate.estimate, self.model)
        flat = self._written_out(graph)
        candidate = Candidate(flat, self.exact.estimate(flat), candidate.rewrites)
        if flat is not graph:
            self._check_composed_peak(graph, candidate)
        return self._overlapped_settings(candidate)

    def _overlapped_settings(self, candidate: Candidate) -> list[Setting]:
        """Transfers overlap the work around them, unless a byte budget has no room for the tensors that then wait."""
        graph = with_transfers_overlapped(candidate.graph, candidate.estimate, self.options.executor)
        if graph is not candidate.graph:
            overlapped = Candidate(graph, self.exact.estimate(graph), candidate.rewrites)
            found = settings(overlapped, self.exact, self.options.shard_size, self.forms)
            if self.has_room_for(found):
                return found
        return settings(candidate, self.exact, self.options.shard_size, self.forms)

    def has_room_for(self, found: Sequence[Setting]) -> bool:
        budget = self.options.budget
        return not isinstance(budget, int) or any(each.peak <= budget for each in found)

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

    def _start(self) -> Candidate:
        """The local rewrites come before the division into forward and backward, which copies what they match."""
        plain = rewritten = self._candidate(self.traced, self.early)
        self.bar.expect(len(EARLY))
        for stage in EARLY:
            rewritten = self._improve(stage, rewritten)
            self.bar.advance(stage.rule)
        if rewritten is plain:
            return self.first
        self.rewritten, self.early = rewritten.graph, rewritten.rewrites
        start = self._candidate(partitioned(rewritten.graph, self.context), rewritten.rewrites)
        rise = max(0, rewritten.estimate.peak - plain.estimate.peak)  # an enabling stage's
        if start.estimate.peak > self.first.estimate.peak + rise:
            return self.first
        return start

    def _branch(self, stage: Stage, pool: list[Setting]) -> list[Setting]:
        """Add the stage's proposals for the most promising candidates."""
        added: list[Setting] = []
        for parent in self._beam(stage, pool) if stage.applies(self.options) else ():
            if (stage.propose, parent) not in self.tried:
                self.tried.add((stage.propose, parent))
                rungs = map(self._settings, self._drafts(stage, parent))
                added += [each for rung in (self._climb(rungs) if stage.ladder else rungs) for each in rung]
        self.bar.advance(stage.rule)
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
            if peak > policy().clearly_more * lowest or seconds > self.objective.most_seconds:
                return
            lowest = min(lowest, peak)

    def _beam(self, stage: Stage, pool: list[Setting]) -> list[Candidate]:
        # Under a byte budget the beam ignores its value, so that a lower budget never ends at a higher peak.
        usual = replace(self.objective, budget=None)
        best = [usual.best(pool), self.objective.leanest(pool)]
        # In a folded graph one slow sharding of the body can halve the peak, where two quick rewrites would too.
        best += [usual.timely(pool)] * bool(best[0].candidate.graph.stacks)
        # Sharding only the head gains little while the layers' activations hide it, and much once they are recomputed.
        if stage.ladder and (head_only := [each for each in pool if loops_only_outside_layers(each.candidate.graph)]):
            best.append(usual.timely(head_only))
        # The same holds for the parts of a layer, which gain little unless the whole layer is recomputed.
        if stage.rule == "parts" and (plain := [each for each in pool if has_no_loop_in_a_layer(each.candidate.graph)]):
            best = [self.objective.leanest(plain), min(plain, key=lambda each: (_saved(each.candidate), each.peak))]
        picks = {self.drafts[setting.candidate]: setting for setting in best}
        return [self._retuned(draft, setting, self.model) for draft, setting in picks.items()]

    def _settings(self, draft: Candidate) -> list[Setting]:
        """A draft is judged as it would run, after the late stages. Those write in place, so drafts go without."""
        finished = draft
        for stage in self.late_stages():
            finished = self._improve(stage, finished)
        self.drafts[finished] = draft
        return settings(finished, self.model, self.options.shard_size, self.forms)

    def _improve(self, stage: Stage, candidate: Candidate) -> Candidate:
        """Take the stage's first proposal that raises neither the peak nor the time."""
        old = candidate.estimate
        for proposed in self._proposals(stage, candidate):
            new = proposed.estimate
            is_timely = stage.enabling or new.seconds <= old.seconds * policy().free_slowdown
            most = old.peak + stage.enabling * policy().advance * old.working
            if stage.required or (new.peak <= most and (is_timely or self._pays(new, old))):
                return proposed
        return candidate

    def _pays(self, new: Estimate, old: Estimate) -> bool:
        return Objective("min" if self.options.budget else None, old).best([old, new]) is new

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


class Restructuring(Search):
    """The search on a program whose form has been changed. Its plans are judged against the one that was `traced`."""

    def __init__(self, folding: Folding, traced: Search, rewrites: tuple[Rewrite, ...]) -> None:
        super().__init__(folding, traced.context, traced.exact.footprint, traced.bar)
        self.early, self.first = rewrites, replace(self.first, rewrites=rewrites)
        self.unrewritten, self.objective = traced.unrewritten, traced.objective


def _saved(candidate: Candidate) -> int:
    """The bytes that are live as backward begins."""
    estimate = candidate.estimate
    turns = (at for at, op in enumerate(estimate.ops) if op.target is CUT or isinstance(op.target, Turn))
    return next((estimate.live[at] for at in turns), estimate.working)
