"""The search for a plan: run the pipeline on a small beam of candidates, and let the budget choose at the end."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.errors import survive
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.layers.runs import EntangledError
from lowtide.graph.layers.unfold import unfolded
from lowtide.graph.sizes import Sizes
from lowtide.graph.validate import InvalidGraphError, validate
from lowtide.options import Options
from lowtide.passes.recompute.baseline import partitioned
from lowtide.passes.recompute.exposure import with_exposed_copied
from lowtide.policy import policy
from lowtide.progress import Progress, progress
from lowtide.proposals import Candidate, Context, Pass, Proposal
from lowtide.remarks import Refusal, Rewrite
from lowtide.search.folding import Folding, foldings, is_one_chain, loops_only_outside_layers
from lowtide.search.interpret import with_small_segments_interpreted
from lowtide.search.objective import Objective
from lowtide.search.pipeline import BRANCHING, EARLY, LATE, Stage
from lowtide.search.preflight import check_added_ops
from lowtide.search.tuning import Setting, settings

# An 80-layer Llama's whole step has about 40,000 ops.
MOST_OPS = 200_000
_YOUNG_OBJECTS = 100_000


@dataclass(frozen=True, eq=False)
class Plan:
    """`unrewritten` has forward and backward divided as `torch.compile` divides them; `before` is its estimate.

    `graph` has every layer written out, but `unrewritten` may be folded. Then `traced` is the graph that was given.
    """

    graph: Graph
    estimate: Estimate
    unrewritten: Graph
    before: Estimate
    executor: str
    sizes: Sizes
    rewrites: Sequence[Rewrite] = ()
    refusals: Sequence[Refusal] = ()
    # What must hold of the sizes for the rewrites to be right.
    conditions: Sequence[Any] = field(default_factory=list)
    traced: Graph | None = None

    @cached_property
    def written_out(self) -> Plan:
        """The same plan, compared with a graph that was never folded. Only a report is worth the time that it takes."""
        if self.traced is None:
            return self
        context = Context(Options(executor=self.executor), Model(self.executor, self.sizes))
        flat = partitioned(self.traced, context)
        return replace(self, unrewritten=flat, before=context.model.estimate(flat), traced=None)


def plan(
    graph: Graph, options: Options, spare_outputs: frozenset[Value] = frozenset(), footprint: Footprint | None = None
) -> Plan:
    """With `footprint`, the chosen plan is compiled, and its rows and its peak go by the compiled code."""
    context = Context(options, Model(options.executor, graph.sizes, bounded=options.has_byte_budget), spare_outputs)
    if all(op.is_view for op in graph.ops):
        return _unrewritten(graph, context)
    if len(graph.ops) > MOST_OPS:
        context.refuse("passes", f"the graph has {len(graph.ops):,} ops, and the passes take at most {MOST_OPS:,}")
        return _unrewritten(graph, context)
    try:
        with progress("lowtide: planning") as bar, _collecting_seldom():
            planned = _searched(graph, context, footprint, bar)
        if footprint:  # without one, the tensors have no data and their device may not exist
            check_added_ops(planned.graph, graph)
        return planned
    except Exception as error:
        context.refusals.clear()
        context.refuse("passes", survive(error, "planning", "The graph runs unrewritten", strict=options.strict))
        return _unrewritten(graph, context)


def _searched(graph: Graph, context: Context, footprint: Footprint | None, bar: Progress) -> Plan:
    try:
        return _best_of(foldings(graph, context.options), context, footprint, bar)
    except EntangledError as error:
        context.refusals.clear()
        context.refuse("layers", f"equal layers are planned one by one, which takes longer: {error}")
        return _best_of([Folding(graph, None)], context, footprint, bar)


def _best_of(tried: list[Folding], context: Context, footprint: Footprint | None, bar: Progress) -> Plan:
    """Only the search with the best candidate is finished, because that compiles."""
    bar.total = bar.done + len(tried) * (len(EARLY) + len(BRANCHING))
    searches = [_Search(folding, context, footprint, bar) for folding in tried]
    pools = {search: search.explore() for search in searches}
    best = searches[0].objective.best([setting for pool in pools.values() for setting in pool])
    return next(search.finish(pool) for search, pool in pools.items() if best in pool)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Candidates hold no cycles, and the collector's walks over them would double the time. Other threads' may."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _unrewritten(graph: Graph, context: Context) -> Plan:
    estimate = context.model.estimate(graph)
    return Plan(graph, estimate, graph, estimate, context.options.executor, graph.sizes, (), context.refusals)


class _Search:
    def __init__(self, folding: Folding, context: Context, footprint: Footprint | None, bar: Progress) -> None:
        graph, shorter = folding.original, folding.shorter
        self.original, self.folding, self.context, self.bar = graph, folding, context, bar
        self.options, self.model = context.options, context.model
        self.traced = shorter if is_one_chain(shorter) else graph
        self.unrewritten = self._candidate(partitioned(self.traced, context))
        self.objective = Objective(self.options.budget, self.unrewritten.estimate)
        self.exact = Model(self.options.executor, graph.sizes, footprint, bounded=self.model.bounded)
        self.drafts: dict[Candidate, Candidate] = {}
        self.divisible: dict[Candidate, tuple[Callable[[float], Proposal], Candidate]] = {}
        self.before_folding: dict[Candidate, Candidate] = {}
        self.folds_late = self.traced is not shorter
        self.sound: set[Op] = set()
        self.tried: set[tuple[Pass, Candidate]] = set()

    def explore(self) -> list[Setting]:
        start = self._start()
        pool = self._settings(self._folded(start))
        budget = self.options.budget
        fits = isinstance(budget, int) and self.options.shard_size is None and pool[0].peak <= budget
        fits = fits and self._finalists(pool[0])[0].peak <= budget  # type: ignore[operator]
        is_tiny = (
            budget is None
            and self.options.shard_size is None
            and pool[0].candidate.estimate.working < policy().tiny_bytes
        )
        for stage in () if fits or is_tiny else BRANCHING:
            pool = self._branch(stage, pool)
        if start.estimate.peak > self.unrewritten.estimate.peak and self.options.shard_size is None:
            pool += self._settings(self._folded(self.unrewritten))
        return pool + self._in_between(pool, budget) if isinstance(budget, int) else pool

    def finish(self, pool: list[Setting]) -> Plan:
        chosen = self._final(pool)
        best = self._retuned(chosen.candidate, chosen, self.exact)
        validate(best.graph, self.original)
        conditions = self.context.scope.conditions() if self.model.sizes else []
        estimates = best.estimate, self.unrewritten.graph, self.unrewritten.estimate if best.rewrites else best.estimate
        remarks = best.rewrites, self.context.refusals
        traced = self.original if self.unrewritten.graph.stacks else None
        return Plan(best.graph, *estimates, self.options.executor, self.model.sizes, *remarks, conditions, traced)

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
            checked += self._finalists(chosen)
            pool = [setting for setting in pool if setting.candidate is not chosen.candidate]
            best = self.objective.best(checked)
            if not isinstance(budget, int) or best.peak <= budget or chosen.peak > budget or not pool:
                return best

    def _finalists(self, setting: Setting) -> list[Setting]:
        """The settings of a candidate as it will run."""
        candidate = self._retuned(setting.candidate, setting, self.model)
        graph = candidate.graph
        if self.options.executor == "inductor":
            graph = with_small_segments_interpreted(graph, candidate.estimate, self.model)
        flat = self._written_out(graph)
        candidate = Candidate(flat, self.exact.estimate(flat), candidate.rewrites)
        if flat is not graph:
            self._check_composed_peak(graph, candidate)
        return settings(candidate, self.exact, self.options.shard_size)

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
        plain = rewritten = self._candidate(self.traced)
        for stage in EARLY:
            rewritten = self._improve(stage, rewritten)
            self.bar.advance(stage.rule)
        if rewritten is plain:
            return self.unrewritten
        start = self._candidate(partitioned(rewritten.graph, self.context), rewritten.rewrites)
        rise = max(0, rewritten.estimate.peak - plain.estimate.peak)  # an enabling stage's
        if start.estimate.peak > self.unrewritten.estimate.peak + rise:
            return self.unrewritten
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
            return map(self._folded, self._proposals(stage, self.before_folding.get(parent, parent)))
        return self._proposals(stage, parent)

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
        picks = {self.drafts[setting.candidate]: setting for setting in best}
        return [self._retuned(draft, setting, self.model) for draft, setting in picks.items()]

    def _settings(self, draft: Candidate) -> list[Setting]:
        """A draft is judged as it would run, after the late stages. Those write in place, so drafts go without."""
        finished = draft
        for stage in LATE:
            finished = self._improve(stage, finished)
        self.drafts[finished] = draft
        return settings(finished, self.model, self.options.shard_size)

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
