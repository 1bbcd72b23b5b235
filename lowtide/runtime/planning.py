"""The plans of one graph at one choice of sizes. They come from a frontier, which is searched once."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lowtide.compat.aot import Returns
from lowtide.cost.estimate import Footprint, Model
from lowtide.graph.intrinsics import Surroundings, cut_of
from lowtide.graph.ir import Graph
from lowtide.graph.unify import unified
from lowtide.options import Options
from lowtide.passes.backward.surroundings import surrounded
from lowtide.passes.backward.tangents import specialised
from lowtide.runtime.plans import cached_plan
from lowtide.search.pick import Goal
from lowtide.search.placing import with_arena
from lowtide.search.planner import Plan, Planner
from lowtide.target.devices import target_of


class Around(NamedTuple):
    """The job around a graph's call.

    `adds` says that its weights have gradients already, and `drops_gradients` that hooks free the new ones. If a plan
    works in more than `free` bytes, it gives way to the fastest that does not.
    """

    calls: int = 1
    adds: bool = False
    drops_gradients: bool = False
    free: int | None = None

    @property
    def among(self) -> Surroundings:
        return Surroundings(self.calls, self.adds or self.drops_gradients)

    @property
    def alone(self) -> Surroundings:
        return Surroundings(drops_gradients=self.drops_gradients)


class Planning:
    """`expected` are the positions of the tangents that backward will get."""

    def __init__(self, joint: Graph, returns: Returns | None, expected: frozenset[int], options: Options) -> None:
        self.original, self.conditions = unified(joint)
        self.sizes, self.expected, self._options = joint.sizes, expected, replace(options, budget=None, quiet=False)
        self._graph, self._spare = self.original, frozenset(self.original.returned)
        if returns and (cut := cut_of(self.original)):
            trained = {returns.with_tangent[position] for position in expected}
            outputs = range(returns.users.start, returns.count)
            self._spare = frozenset(cut.args[index] for index in outputs if index not in trained)
            self._graph = specialised(self.original, expected)
        self._planners: dict[tuple[Surroundings, bool], tuple[Graph, Planner]] = {}

    def plan(self, goal: Goal, around: Around, footprint: Footprint | None) -> Plan:
        """A plan with the figures of one call, in an arena if the options ask for one."""

        def one_call(goal: Goal) -> Plan:
            planned = self._picked(goal, around.among, footprint)
            if around.free is not None and planned.estimate.working > around.free:
                goal = Goal(sys.maxsize, aims=(planned.estimate.held + around.free,))
                planned = self._picked(goal, around.among, footprint)
            return _for_one_call(planned, around.alone, footprint, bounded=bool(goal.limits))

        if not self._options.arena:
            return one_call(goal)
        budget = goal.limits[0] if goal.limits else goal.budget
        return with_arena(one_call(goal), budget, lambda lower: one_call(Goal(lower)), footprint)

    def _picked(self, goal: Goal, among: Surroundings, footprint: Footprint | None) -> Plan:
        is_bounded = bool(goal.limits) and not all(target_of(value.device).is_cpu for value in self._graph.producer)
        if (among, is_bounded) not in self._planners:
            graph = surrounded(self._graph, among)
            self._planners[among, is_bounded] = graph, Planner(graph, self._options, self._spare, bounded=is_bounded)
        graph, planner = self._planners[among, is_bounded]
        search = partial(planner.plan, goal, footprint)
        # Without data there is no footprint, so the plan is only a forecast.
        return cached_plan(graph, self._options, goal, self._spare, search) if footprint else search()


def _for_one_call(planned: Plan, alone: Surroundings, footprint: Footprint | None, *, bounded: bool) -> Plan:
    """The search judged the graph in its surroundings. A step's ledger and its report add those by themselves."""
    if (graph := surrounded(planned.graph, alone)) is planned.graph:
        return planned
    unrewritten = surrounded(planned.unrewritten, alone) if planned.rewrites else graph
    traced = planned.traced and surrounded(planned.traced, alone)
    estimate = Model(planned.executor, planned.sizes, footprint, bounded=bounded).estimate(graph)
    before = Model(planned.executor, planned.sizes).estimate(unrewritten) if planned.rewrites else estimate
    return replace(planned, graph=graph, estimate=estimate, unrewritten=unrewritten, before=before, traced=traced)
