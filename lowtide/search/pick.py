"""What the `budget` option means: which point of a frontier it picks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from lowtide.policy import policy


class Point(Protocol):
    @property
    def peak(self) -> int: ...
    @property
    def working(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def compilations(self) -> int:
        """How many more pieces of code there are to compile."""


P = TypeVar("P", bound=Point)


@dataclass(frozen=True)
class Goal:
    """A budget, and what the job around the graph adds to it.

    The job holds `beside` bytes more than the graph counts, and reaches `floor` at another moment whatever the plan.
    `aims` are limits below a byte budget, the lowest first. They are met if they can be, but not at any price.
    Within a limit, the leanest plan is taken of those that are at most `patience` times as slow as the fastest.
    """

    budget: int | str | None = None
    beside: int = 0
    floor: int = 0
    aims: tuple[int, ...] = ()
    patience: float = 1.0

    @property
    def limits(self) -> tuple[int, ...]:
        return (*self.aims, self.budget) if isinstance(self.budget, int) else ()

    def peak_of(self, point: Point) -> int:
        """The job's."""
        return max(point.peak + self.beside, self.floor)


def pick(points: Sequence[P], goal: Goal, unrewritten: Point) -> P:
    """For a byte budget that no point meets, the one with the lowest peak."""
    points = front(points)
    if goal.budget is None:
        return best_trade(points, unrewritten, policy().exchange_rate, policy().min_slowdown, goal)
    if goal.budget == "min":
        return min(_timely(points, unrewritten, policy().min_slowdown), key=lambda point: point.peak)
    lean = best_trade(points, unrewritten, policy().lean_exchange_rate, math.inf)
    for limit in goal.limits:
        if fitting := [point for point in points if point.peak <= min(limit, unrewritten.peak)]:
            has_missed_an_aim = limit > goal.limits[0]
            slowest = goal.patience * min(point.seconds for point in fitting)
            quick = min((point for point in fitting if point.seconds <= slowest), key=lambda point: point.peak)
            return lean if has_missed_an_aim and lean in fitting else quick
    return min(points, key=lambda point: point.peak)


def best_trade(points: Sequence[P], unrewritten: Point, rate: float, slowdown: float, goal: Goal | None = None) -> P:
    """Each 1% of time must buy `rate` percent of the peak. Compile time only breaks ties.

    With the default's `goal`, the peak is the job's, and time costs more past the usual slowdown.
    """

    def cost(point: P) -> float:
        overtime = max(1, point.seconds / unrewritten.seconds / policy().usual_slowdown) if goal else 1
        time = rate * math.log(point.seconds) + policy().overtime_rate * math.log(overtime)
        return math.log((goal.peak_of(point) if goal else point.peak) + 1) + time

    costs = {point: cost(point) for point in _timely(_preferred(points), unrewritten, slowdown)}
    least = min(costs.values())
    tied = (point for point, cost in costs.items() if cost <= least + policy().tie)
    return min(tied, key=lambda point: (point.compilations, costs[point]))


def front(points: Iterable[P]) -> list[P]:
    """The points that are worth choosing from, the fastest first. Each is clearly leaner than the one before."""
    near, kept = 1 + policy().tie, list[P]()
    for point in sorted(_preferred(list(points)), key=lambda each: (each.seconds, each.peak, each.compilations)):
        if not kept or near * point.working < kept[-1].working:
            kept.append(point)
        elif point.working <= near * kept[-1].working and point.seconds <= near * kept[-1].seconds:
            is_clear = len(kept) == 1 or near * point.working < kept[-2].working
            if is_clear and (point.compilations, point.peak) < (kept[-1].compilations, kept[-1].peak):
                kept[-1] = point
    return kept


def _timely(points: Sequence[P], unrewritten: Point, slowdown: float) -> list[P]:
    limit = max(slowdown * unrewritten.seconds, min(point.seconds for point in points))
    timely = [point for point in points if point.seconds <= limit]
    return [point for point in timely if point.peak <= unrewritten.peak] or timely


_wishes: ContextVar[tuple[Callable[[Any], bool], ...]] = ContextVar("wishes", default=())


@contextmanager
def preferring(is_wanted: Callable[[Any], bool]) -> Iterator[None]:
    """Meanwhile, pick among the settings that `is_wanted` accepts, if there are any, whatever they cost.

    This is how a test or the fuzzer asks for a plan that a tiny program is not worth.
    """
    token = _wishes.set((*_wishes.get(), is_wanted))
    try:
        yield
    finally:
        _wishes.reset(token)


def has_wishes() -> bool:
    return bool(_wishes.get())


def _preferred(points: Sequence[P]) -> Sequence[P]:
    for is_wanted in _wishes.get():
        points = list(filter(is_wanted, points)) or points
    return points
