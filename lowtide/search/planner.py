"""Makes plans from a graph's frontier. If planning fails, the plan is the unrewritten graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lowtide.compat.threads import collecting_seldom
from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.errors import survive
from lowtide.graph.ir import Graph, Hosting, Value
from lowtide.graph.layers.runs import EntangledError
from lowtide.graph.sizes import Sizes
from lowtide.options import Options
from lowtide.passes.host.propose import with_hosted_moved
from lowtide.passes.recompute.baseline import partitioned
from lowtide.progress import Progress, progress
from lowtide.proposals import Candidate, Context
from lowtide.remarks import Refusal, Rewrite
from lowtide.search.folding import foldings, unfolded_only
from lowtide.search.frontier import Frontier, Reach
from lowtide.search.log import log
from lowtide.search.pick import Goal, front
from lowtide.search.preflight import check_added_ops
from lowtide.search.tuning import Setting

# An 80-layer Llama's whole step has about 40,000 ops.
MOST_OPS = 200_000


@dataclass(frozen=True, eq=False)
class Plan:
    """`unrewritten` has forward and backward divided as `torch.compile` divides them; `before` is its estimate.

    `graph` has every layer written out, but `unrewritten` may be folded. Then `traced` is the graph that was given.

    A plan that is `as_written` never runs, because its code needs less in eager. It only gives the figures.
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
    as_written: bool = False

    @cached_property
    def written_out(self) -> Plan:
        """The same plan, compared with a graph that was never folded. Only a report is worth the time that it takes."""
        if self.traced is None:
            return self
        context = Context(Options(executor=self.executor), Model(self.executor, self.sizes))
        flat = partitioned(self.traced, context)
        return replace(self, unrewritten=flat, before=context.model.estimate(flat), traced=None)


class Planner:
    """Plans one graph for any number of goals, from one frontier. `options.budget` is not read.

    A `bounded` one counts the most that a GPU's allocator may add to each block, as a byte budget must.
    """

    def __init__(
        self, graph: Graph, options: Options, spare_outputs: frozenset[Value] = frozenset(), *, bounded: bool = False
    ) -> None:
        model = Model(options.executor, graph.sizes, bounded=bounded)
        self._graph, self._context = graph, Context(replace(options, budget=None), model, spare_outputs)
        self._frontier = Frontier(graph, self._context, foldings)

    def plan(self, goal: Goal, footprint: Footprint | None = None) -> Plan:
        """With `footprint`, the chosen plan is compiled, and its rows and its peak go by the compiled code."""
        graph, context = self._graph, self._context
        if all(op.is_view for op in graph.ops):
            return self._unrewritten()
        if len(graph.ops) > MOST_OPS:
            return self._unrewritten(f"the graph has {len(graph.ops):,} ops, and the passes take at most {MOST_OPS:,}")
        try:
            with progress("lowtide: planning") as bar, collecting_seldom():
                planned = self._searched(goal, footprint, bar)
            if footprint:  # without one, the tensors have no data and their device may not exist
                check_added_ops(planned.graph, graph)
            return planned
        except Exception as error:
            self._frontier = Frontier(graph, context, foldings)
            return self._unrewritten(
                survive(error, "planning", "The graph runs unrewritten", strict=context.options.strict)
            )

    def frontier(self) -> list[Setting]:
        """The fastest first. It is empty if the graph cannot be searched."""
        if len(self._graph.ops) > MOST_OPS or all(op.is_view for op in self._graph.ops):
            return []
        try:
            with progress("lowtide: planning") as bar, collecting_seldom():
                return front(self._frontier.points(Reach.TIMELY, bar))
        except Exception as error:
            survive(error, "planning", "The report has no frontier", strict=self._context.options.strict)
            return []

    def _searched(self, goal: Goal, footprint: Footprint | None, bar: Progress) -> Plan:
        graph, context, model = self._graph, self._context, self._context.model
        exact = Model(model.executor, model.sizes, footprint, bounded=model.bounded)
        try:
            best, search = self._frontier.chosen(goal, exact, bar)
        except EntangledError as error:
            context.refusals.clear()
            context.refuse("layers", f"equal layers are planned one by one, which takes longer: {error}")
            self._frontier = Frontier(graph, context, unfolded_only)
            best, search = self._frontier.chosen(goal, exact, bar)
        unrewritten = self._frontier.unrewritten if best.rewrites else best
        if graph.hosting:
            on_device = unrewritten.graph.but(hosting=Hosting())
            unrewritten = Candidate(on_device, model.estimate(on_device), ())
        return Plan(
            best.graph,
            best.estimate,
            unrewritten.graph,
            unrewritten.estimate,
            model.executor,
            model.sizes,
            best.rewrites,
            list(search.context.refusals),
            [*context.scope.conditions(), *search.conditions()] if model.sizes else [],
            graph.but(hosting=Hosting()) if unrewritten.graph.stacks else None,
        )

    def _unrewritten(self, reason: str | None = None) -> Plan:
        graph, model = with_hosted_moved(self._graph, self._context.options.executor), self._context.model
        estimate, refusals = model.estimate(graph), [Refusal("passes", reason)] if reason else []
        log.info("the graph stays unrewritten: %s", reason or "it has only views")
        return Plan(graph, estimate, graph, estimate, model.executor, graph.sizes, (), refusals)


def plan(
    graph: Graph, options: Options, spare_outputs: frozenset[Value] = frozenset(), footprint: Footprint | None = None
) -> Plan:
    """The plan for a graph that is the whole job."""
    return Planner(graph, options, spare_outputs, bounded=options.has_byte_budget).plan(Goal(options.budget), footprint)
