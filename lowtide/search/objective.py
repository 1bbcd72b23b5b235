"""What the `budget` option means: which of several (peak, time) points is the best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lowtide.proposals import EXCHANGE_RATE

USUAL_SLOWDOWN, HALVING_SLOWDOWN, MIN_SLOWDOWN = 1.1, 1.45, 1.5
# A plan that halves the peak has repaid its time as a whole. This keeps it from replacing one that nearly does.
_HALVING_EXCHANGE_RATE = 1
# Under "min", time only breaks ties, such as a last halving of the shard that gains a few bytes.
_MIN_EXCHANGE_RATE = 0.05
# A piece of code takes seconds to compile, so it must buy this share of the peak.
_EFFORT = 0.015


class Point(Protocol):
    @property
    def peak(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def effort(self) -> int:
        """How many more pieces of code there are to compile."""


P = TypeVar("P", bound=Point)


@dataclass(frozen=True)
class Objective:
    budget: int | str | None
    unrewritten: Point

    def best(self, points: Sequence[P]) -> P:
        """For a byte budget that no point meets, the one with the lowest peak."""
        if self.budget is None:
            return self._by_default(points)
        if isinstance(self.budget, str):
            return self._cheapest(points, _MIN_EXCHANGE_RATE, MIN_SLOWDOWN)
        fitting = [point for point in points if point.peak <= min(self.budget, self.unrewritten.peak)]
        return min(fitting, key=lambda x: (x.seconds, x.peak)) if fitting else self.leanest(points)

    def leanest(self, points: Sequence[P]) -> P:
        """The lowest peak in the time that this objective could ever accept."""
        return self._cheapest(points, _MIN_EXCHANGE_RATE, self._most_slowdown)

    @property
    def most_seconds(self) -> float:
        return self._most_slowdown * self.unrewritten.seconds

    @property
    def _most_slowdown(self) -> float:
        return HALVING_SLOWDOWN if self.budget is None else MIN_SLOWDOWN if self.budget == "min" else math.inf

    def _by_default(self, points: Sequence[P]) -> P:
        """A slow point only if it halves the peak, and no timely one does."""
        usual = self._cheapest(points, EXCHANGE_RATE, USUAL_SLOWDOWN)
        halving = [point for point in points if 2 * point.peak <= self.unrewritten.peak]
        if not halving or (usual in halving and usual.seconds <= USUAL_SLOWDOWN * self.unrewritten.seconds):
            return usual
        slow = self._cheapest(halving, EXCHANGE_RATE, HALVING_SLOWDOWN)
        return self._cheapest([usual, slow], _HALVING_EXCHANGE_RATE, HALVING_SLOWDOWN)

    def _cheapest(self, points: Sequence[P], rate: float, slowdown: float) -> P:
        limit = max(slowdown * self.unrewritten.seconds, min(point.seconds for point in points))
        timely = [point for point in points if point.seconds <= limit]
        lean = [point for point in timely if point.peak <= self.unrewritten.peak] or timely
        return min(
            lean, key=lambda point: math.log(point.peak + 1) + rate * math.log(point.seconds) + _EFFORT * point.effort
        )
