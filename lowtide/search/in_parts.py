"""The search with the batch's parts outside and the layers inside. Each loop's body gets a search of its own."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lowtide.cost.estimate import Model
from lowtide.graph.intrinsics import PART, Loop
from lowtide.graph.ir import Graph, Op
from lowtide.graph.kinds import is_heavy
from lowtide.graph.layers.runs import copies
from lowtide.graph.layers.unfold import unfolded
from lowtide.graph.sizes import evaluate
from lowtide.graph.validate import validate
from lowtide.passes.loops.additions import add_exactly
from lowtide.passes.loops.batch.model import model_in_parts
from lowtide.passes.loops.batch.region import batches_of
from lowtide.passes.loops.draws import with_free_draws
from lowtide.passes.recompute.baseline import partitioned
from lowtide.policy import policy
from lowtide.progress import Progress
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite
from lowtide.search.beam import Search
from lowtide.search.folding import Folder, Folding
from lowtide.search.log import log
from lowtide.search.pick import Goal, pick
from lowtide.search.pipeline import LATE
from lowtide.search.tuning import Form, Setting, row_counts, settings
from lowtide.stages import Stage


def search_in_parts(whole: Search, pool: Sequence[Setting], fold: Folder, bar: Progress) -> Search | None:
    """None if the graph has no batch, or if no plan in parts could beat those in `pool`, which `whole` found."""
    options, context = whole.options, whole.context
    if not options.allows("parts") or options.shard_size is not None:
        return None
    if policy().part_samples is None and not _could_win(whole, pool):
        log.info("the whole model is not tried in parts: it has no batch, or its sums would take what parts save")
        return None
    if _reads_hosted_weights(whole.original):  # each part would fetch every weight again
        return None
    if options.arena:
        context.refuse("parts", "an arena cannot serve loops within loops", hint="arena=False may need less memory")
        return None
    flat = unfolded(whole.rewritten.graph)
    validate(flat, whole.original)
    flat = with_free_draws(flat, context)
    proposal = model_in_parts(flat, context)
    return _InParts(whole, flat, proposal, fold, bar) if proposal else None


def _reads_hosted_weights(graph: Graph) -> bool:
    if not graph.hosting.inputs:
        return False
    passes = graph.ancestors(op.result for op in graph.ops if is_heavy(op))
    return not set(graph.hosting.inputs).isdisjoint(value for op in passes for value in op.operands)


def _could_win(whole: Search, pool: Sequence[Setting]) -> bool:
    """Every gradient is live throughout a loop over parts, in float32. A shallow graph is left to the sharder."""
    graph = whole.rewritten.graph
    if sum(copies(graph, op) for op in graph.ops if is_heavy(op) and not op.origin.backward) < policy().fewest_matmuls:
        return False
    batch = next(batches_of(graph), None)
    if batch is None:
        return False
    least = batch.summed_bytes + policy().least_part * batch.tiled_bytes / batch.samples
    # Such a plan takes about the unrewritten time. It must beat the default's point at that time, or else the leanest.
    usual, peak = pick(pool, Goal(), whole.baseline), whole.baseline.held + least
    gain = (usual.seconds / whole.baseline.seconds) ** policy().exchange_rate
    return peak < max(gain * usual.peak, whole.leanest(pool).peak)


class _InBody(Search):
    def late_stages(self) -> Sequence[Stage]:
        """The additions are made before any other op writes in place."""
        first = next(at for at, stage in enumerate(LATE) if stage.rule == "schedule")
        return [*LATE[:first], Stage("parts", add_exactly, required=True), *LATE[first:]]

    def judged_by(self, model: Model) -> _InBody:
        """The same search, on a part of another size."""
        resized = copy.copy(self)
        resized.model = model
        return resized


class _InParts(Search):
    """Its candidates are the graph around the loops. A setting picks each loop's form."""

    def __init__(self, whole: Search, original: Graph, proposal: Proposal, fold: Folder, bar: Progress) -> None:
        rewrites = (*whole.rewritten.rewrites, *proposal.rewrites)
        super().__init__(Folding(proposal.graph, None), whole.context, whole.slowdown, whole.baseline, rewrites)
        self.original, self.fold, self.bar = original, fold, bar
        self.origins: dict[Candidate, _InBody] = {}
        self.chosen: dict[Graph, Form] = {}

    def conditions(self) -> list[Any]:
        """A body is traced for some size of part, and is right for any."""
        scopes = {search.context.scope for search in self.origins.values()}
        found = [each.subs(PART, scope.sizes[PART]) for scope in scopes for each in scope.conditions()]
        return [each for each in found if each.free_symbols]

    def finalists(self, setting: Setting, exact: Model, limits: Sequence[int]) -> list[Setting]:
        replacements = {}
        for op in _loops_over_parts(setting.candidate.graph):
            form = setting.choices[op.result].form
            assert form
            search = self.origins[form.plan.candidate].judged_by(self.model.within(form.rows))
            forms = [Form(form.rows, each) for each in search.finalists(form.plan, exact.within(form.rows), ())]
            replacements[op] = [self._with_forms(op, forms)]
        graph = setting.candidate.graph.replacing(replacements)
        choices = {result: choice for result, choice in setting.choices.items() if not choice.form}
        setting = replace(setting, candidate=self._candidate(graph, setting.candidate.rewrites), choices=choices)
        return super().finalists(setting, exact, limits)

    def finished(self, chosen: Setting, exact: Model) -> Candidate:
        best = super().finished(chosen, exact)
        loops = _loops_over_parts(best.graph)
        inner = [each for op in loops for each in self.chosen[op.target.body].plan.candidate.rewrites]
        # What a body's rewrites saved was found for a part of another size. The parts get the credit for all of it.
        others = [*best.rewrites, *dict.fromkeys(replace(each, saved=0) for each in inner)]
        saved = self.baseline.peak - best.estimate.peak - sum(each.saved for each in others)
        parts = Rewrite("parts", "; then ".join(map(self._described, loops)), loops[0].origin.source, saved)
        return replace(best, rewrites=(parts, *others))

    def _described(self, loop: Op) -> str:
        extent = evaluate(loop.target.extent, self.model.sizes)
        rows, origins = loop.target.rows_in(extent), {op.origin.backward for op in loop.target.body.ops if is_heavy(op)}
        what = "forward and backward run" if True in origins else "forward runs"
        return f"{what} in {-(-extent // rows)} parts of {rows} sample{'s' * (rows > 1)}"

    def _roots(self) -> list[Candidate]:
        loops = _loops_over_parts(self.traced)
        graph = self.traced.replacing({op: [self._with_forms(op, self._forms_of(op))] for op in loops})
        validate(graph, self.original)
        return [self._candidate(partitioned(graph, self.context), self.rewritten.rewrites)]

    def as_traced(self) -> list[Setting]:
        return []

    def _with_forms(self, loop: Op, forms: Sequence[Form]) -> Op:
        """The loop in its leanest form, so that the passes around it see the next largest part of the peak."""
        self.forms |= {form.plan.graph: forms for form in forms}
        self.chosen |= {form.plan.graph: form for form in forms}
        leanest = min(forms, key=lambda form: form.working)
        return loop.but(target=replace(loop.target, rows=leanest.rows, body=leanest.plan.graph))

    def _forms_of(self, loop: Op) -> list[Form]:
        """The forms that no other beats in both memory and time."""
        body, options = loop.target.body, self.options
        options = replace(options, disable=options.disable | {"schedule", "keep_factors"})
        context = Context(options, self.model.within(body.sizes[PART]), refusals=self.context.refusals)
        candidates: list[Candidate] = []
        for folding in self.fold(body):
            search = _InBody(folding, context, self.slowdown)
            front = _front((each.peak, each.seconds, each.candidate) for each in search.explore(self.bar))
            self.origins |= dict.fromkeys(front, search)
            candidates += dict.fromkeys(front)
        forms = [form for rows in self._part_sizes(loop) for each in candidates for form in self._resized(each, rows)]
        return _front((x.working, self.model.looping(loop, x.rows, x.plan.seconds), x) for x in forms)

    def _part_sizes(self, loop: Op) -> list[int]:
        samples = policy().part_samples
        return [samples] if samples else sorted(row_counts(loop.target, self.model, None))

    def _resized(self, candidate: Candidate, samples: int) -> Iterator[Form]:
        model = self.model.within(samples)
        resized = replace(candidate, estimate=model.estimate(candidate.graph))
        self.origins[resized] = self.origins[candidate]
        return (Form(samples, setting) for setting in settings(resized, model, None, {}))


def _loops_over_parts(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if isinstance(op.target, Loop) and op.target.symbol == PART]


def _front(points: Iterator[tuple[int, float, Any]]) -> list[Any]:
    """Of (bytes, seconds, item), the items that are quicker than all with fewer bytes."""
    front: list[tuple[float, Any]] = []
    for _, seconds, item in sorted(points, key=lambda point: point[:2]):
        if not front or seconds < front[-1][0]:
            front.append((seconds, item))
    return [item for _, item in front]
