"""A graph's frontier: its plans, as points of time against peak. It is made without knowing the budget."""

from __future__ import annotations

import enum
import logging
import math
from collections.abc import Sequence
from functools import cached_property

from lowtide.cost.estimate import Model
from lowtide.errors import survive
from lowtide.graph.ir import Graph
from lowtide.policy import policy
from lowtide.progress import Progress
from lowtide.proposals import Candidate, Context
from lowtide.search.beam import Search
from lowtide.search.folding import Folder, Folding
from lowtide.search.in_parts import search_in_parts
from lowtide.search.in_tiles import search_in_tiles
from lowtide.search.log import log, log_points
from lowtide.search.pick import Goal, front, has_wishes, pick
from lowtide.search.restructuring import Restructured, restructured
from lowtide.search.tuning import Setting

Points = dict[Setting, Search]


class Reach(enum.IntEnum):
    """A frontier is made in stretches, since most budgets need only its first ones. Each includes those before it."""

    FREE = enum.auto()  # the rewrites that cost no time
    TIMELY = enum.auto()  # as far as "min" may go
    ALL = enum.auto()


class Frontier:
    def __init__(self, graph: Graph, context: Context, fold: Folder) -> None:
        self._graph, self._context, self._fold = graph, context, fold
        self._points: dict[Reach, Points] = {}

    @property
    def unrewritten(self) -> Candidate:
        return self._traced.first

    def chosen(self, goal: Goal, exact: Model, bar: Progress) -> tuple[Candidate, Search]:
        """The plan for `goal`, with its peak by the `exact` model, and the search that found it."""
        may_be_free = self._context.options.shard_size is None and not has_wishes()
        if not goal.limits:
            is_tiny = goal.budget is None and self._traced.baseline.working < policy().tiny_bytes
            points = self.points(Reach.FREE if is_tiny and may_be_free else Reach.TIMELY, bar)
            best, search = self._final(points, goal, exact)
            return search.finished(best, exact), search
        for reach in Reach if may_be_free else (Reach.TIMELY, Reach.ALL):
            points = self.points(reach, bar)
            most_seconds = self._slowdown(reach) * self._traced.baseline.seconds
            if reach is not Reach.ALL:
                points = {point: search for point, search in points.items() if point.seconds <= most_seconds}
            if reach is Reach.ALL or any(point.peak <= goal.limits[0] for point in front(points)):
                best, search = self._final(points | self._in_between(points, goal), goal, exact)
                if best.peak <= goal.limits[0]:
                    break
        return search.finished(best, exact), search

    def points(self, reach: Reach, bar: Progress) -> Points:
        if reach not in self._points:
            earlier = self.points(Reach.TIMELY, bar) if reach is Reach.ALL else {}
            self._points[reach] = earlier | self._explored(reach, bar)
        return self._points[reach]

    @cached_property
    def _foldings(self) -> list[Folding]:
        return self._fold(self._graph)

    @cached_property
    def _traced(self) -> Search:
        return Search(self._foldings[0], self._context, self._slowdown(Reach.TIMELY))

    @cached_property
    def _changed(self) -> Restructured | None:
        return restructured(self._graph, self._context)

    def _slowdown(self, reach: Reach) -> float:
        return {Reach.FREE: policy().free_slowdown, Reach.TIMELY: policy().min_slowdown, Reach.ALL: math.inf}[reach]

    def _explored(self, reach: Reach, bar: Progress) -> Points:
        """The roots are the graph as traced and its restructured form, each in every folding, and each in parts."""
        unrewritten, changed, slowdown = self._traced.baseline, self._changed, self._slowdown(reach)
        points: Points = {}
        if changed:
            foldings = self._fold(changed.graph)
            roots = [Search(each, self._context, slowdown, unrewritten, changed.rewrites) for each in foldings]
            points = self._from(roots, reach, bar)
            has_halved = 2 * min(point.working for point in points) <= unrewritten.working
            if has_halved or not changed.may_lose:
                return points | dict.fromkeys(self._traced.as_traced(), self._traced)
        first = self._traced if reach is not Reach.ALL else Search(self._foldings[0], self._context, slowdown)
        others = [Search(each, self._context, slowdown, unrewritten) for each in self._foldings[1:]]
        return points | self._from([first, *others], reach, bar)

    def _from(self, roots: Sequence[Search], reach: Reach, bar: Progress) -> Points:
        if reach is Reach.FREE:
            log.info("only rewrites that cost no time are tried, since the graph is tiny or may fit as it is")
            return dict.fromkeys(roots[0].start + roots[0].fallback, roots[0])
        points = {point: search for search in roots for point in search.explore(bar)}
        if in_parts := search_in_parts(roots[0], list(points), self._fold, bar):
            points |= dict.fromkeys(in_parts.explore(bar), in_parts)
        try:
            if in_tiles := search_in_tiles(roots[0], list(points)):
                points |= dict.fromkeys(in_tiles.explore(bar), in_tiles)
        except Exception as error:  # the other searches' plans still stand
            reason = survive(error, "tiling", "The graph runs without tiles", strict=self._context.options.strict)
            self._context.refuse("tiles", reason, hint="strict=True raises it with its traceback")
        return points

    def _in_between(self, points: Points, goal: Goal) -> Points:
        """The point that a byte budget picks may go further than it must."""
        whole = self._pick(list(points), goal)
        if whole.peak > goal.limits[0]:
            return {}
        return dict.fromkeys(points[whole].in_between(whole, goal.limits[0]), points[whole])

    def _final(self, points: Points, goal: Goal, exact: Model) -> tuple[Setting, Search]:
        """Compile the picked point, correct its figures, and pick again.

        Compiling takes seconds, so the default stays with its first candidate, and "min" tries one more.
        """
        guessed, known = dict(points), Points()
        best = self._pick(list(guessed), goal)
        more = math.inf if goal.limits else int(goal.budget == "min")
        while best in guessed:
            search, candidate = guessed[best], best.candidate
            known |= dict.fromkeys(search.finalists(best, exact, goal.limits), search)
            guessed = {each: owner for each, owner in guessed.items() if more and each.candidate is not candidate}
            more -= 1
            best = self._pick([*known, *guessed], goal)
        if self._has_lost(best):
            traced = self._traced
            known |= dict.fromkeys(traced.finalists(traced.as_traced()[0], exact, goal.limits), traced)
            best = min(known, key=lambda each: each.peak)
        log_points(logging.INFO, f"budget={goal.budget!r} picks", [best], self._traced.baseline.seconds)
        return best, known[best]

    def _has_lost(self, best: Setting) -> bool:
        """Whether its compiled code needs more than the graph was predicted to need before any rewrite."""
        can_go_back = self._context.options.shard_size is None and bool(best.rules)
        return can_go_back and best.peak > policy().clearly_more * self._traced.baseline.peak

    def _pick(self, points: Sequence[Setting], goal: Goal) -> Setting:
        return pick(points, goal, self._traced.baseline)
