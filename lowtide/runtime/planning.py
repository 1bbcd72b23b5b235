"""The plans of one graph at one choice of sizes. They come from a frontier, which is searched once."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lowtide.compat.aot import Returns
from lowtide.cost.estimate import Footprint, Model
from lowtide.graph.intrinsics import Surroundings, cut_of
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes
from lowtide.graph.unify import unified
from lowtide.options import Options
from lowtide.passes.backward.surroundings import surrounded
from lowtide.passes.backward.tangents import specialised
from lowtide.passes.recompute.exposure import worth_lending
from lowtide.runtime.full_masks import with_ones
from lowtide.runtime.placement import Placed
from lowtide.runtime.plans import cached_plan
from lowtide.search.pick import Goal
from lowtide.search.placing import with_arena
from lowtide.search.planner import Plan, Planner
from lowtide.search.tuning import Setting
from lowtide.target.devices import target_of


class Around(NamedTuple):
    """The job around a graph's call.

    `adds` says that its weights have gradients already, and `drops_gradients` that hooks free the new ones. With
    `drops_outputs`, the caller is expected to keep only the outputs that get a gradient, as trainers do. The inputs at
    `lent` may be taken on loan. A plan that works in over `free` bytes gives way to the fastest that does not.
    """

    calls: int = 1
    adds: bool = False
    drops_gradients: bool = False
    drops_outputs: bool = False
    lent: frozenset[int] = frozenset()
    free: int | None = None

    @property
    def among(self) -> Surroundings:
        return Surroundings(self.calls, self.adds or self.drops_gradients, lent=self.lent)


class Assumed(NamedTuple):
    """`expected` are the positions of the tangents that backward will get. The inputs at `ones` are full of ones."""

    sizes: Sizes
    expected: frozenset[int]
    ones: frozenset[int]
    placed: Placed


class Planning:
    def __init__(self, joint: Graph, returns: Returns | None, assumed: Assumed, options: Options) -> None:
        graph, self.conditions = unified(joint.but(sizes=assumed.sizes))
        graph, expected = with_ones(graph, assumed.ones), assumed.expected
        self.original, self.assumed = graph.but(hosting=assumed.placed.hosting_of(graph)), assumed
        self._options = replace(options, budget=None, quiet=False)
        self._graph, self._spare = self.original, frozenset(self.original.returned)
        self._spare_positions: frozenset[int] = frozenset()
        if returns and (cut := cut_of(self.original)):
            trained = {returns.with_tangent[position] for position in expected}
            outputs = range(returns.users.start, returns.count)
            self._spare_positions = frozenset(outputs).difference(trained)
            self._spare = frozenset(cut.args[index] for index in self._spare_positions)
            self._graph = specialised(self.original, expected)
        self._planners: dict[tuple[Surroundings, bool], tuple[Graph, Planner]] = {}

    def plan(self, goal: Goal, around: Around, footprint: Footprint | None) -> Plan:
        """A plan with the figures of one call, in an arena if the options ask for one."""
        alone, among = Surroundings(drops_gradients=around.drops_gradients, lent=around.lent), around.among

        def one_call(goal: Goal) -> Plan:
            dropped = self.dropped(around) if not goal.limits else frozenset()  # a limit holds whatever is kept
            planned = self._picked(goal, replace(among, dropped=dropped), footprint)
            if around.free is not None and _surrounded(planned, among, footprint).estimate.working > around.free:
                goal = Goal(sys.maxsize, aims=(planned.estimate.held + around.free,))
                planned = self._picked(goal, among, footprint)
            return _surrounded(planned, alone, footprint, bounded=bool(goal.limits))

        if not self._options.arena:
            return one_call(goal)
        budget = goal.limits[0] if goal.limits else goal.budget
        return with_arena(one_call(goal), budget, lambda lower: one_call(Goal(lower)), footprint)

    def frontier(self, around: Around) -> list[Setting]:
        return self._planner(replace(around.among, dropped=self.dropped(around)), is_bounded=False)[1].frontier()

    @property
    def worth_lending(self) -> Iterator[int]:
        return worth_lending(self._graph)

    def dropped(self, around: Around) -> frozenset[int]:
        """The positions of the outputs that the caller is expected to let go of before backward."""
        return self._spare_positions if around.drops_outputs else frozenset()

    def _planner(self, among: Surroundings, *, is_bounded: bool) -> tuple[Graph, Planner]:
        if (among, is_bounded) not in self._planners:
            graph = surrounded(self._graph, among)
            self._planners[among, is_bounded] = graph, Planner(graph, self._options, self._spare, bounded=is_bounded)
        return self._planners[among, is_bounded]

    def _picked(self, goal: Goal, among: Surroundings, footprint: Footprint | None) -> Plan:
        is_bounded = bool(goal.limits) and not all(target_of(value.device).is_cpu for value in self._graph.producer)
        graph, planner = self._planner(among, is_bounded=is_bounded)
        search = partial(planner.plan, goal, footprint)
        # Without data there is no footprint, so the plan is only a forecast.
        return cached_plan(graph, self._options, goal, self._spare, search) if footprint else search()


def _surrounded(planned: Plan, around: Surroundings, footprint: Footprint | None, *, bounded: bool = False) -> Plan:
    """The plan's figures in other surroundings. A step's ledger and its report add the job's by themselves."""
    if (graph := surrounded(planned.graph, around)) is planned.graph:
        return planned
    unrewritten = surrounded(planned.unrewritten, around) if planned.rewrites else graph
    traced = planned.traced and surrounded(planned.traced, around)
    estimate = Model(planned.executor, planned.sizes, footprint, bounded=bounded).estimate(graph)
    before = Model(planned.executor, planned.sizes).estimate(unrewritten) if planned.rewrites else estimate
    return replace(planned, graph=graph, estimate=estimate, unrewritten=unrewritten, before=before, traced=traced)
