"""What the `budget` option means: which of several (peak, time) points is the best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lowtide.policy import policy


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
            return self._cheapest(points, policy().min_exchange_rate, policy().min_slowdown)
        fitting = [point for point in points if point.peak <= min(self.budget, self.unrewritten.peak)]
        return min(fitting, key=lambda x: (x.seconds, x.peak)) if fitting else self.leanest(points)

    def leanest(self, points: Sequence[P]) -> P:
        """The lowest peak in the time that this objective could ever accept."""
        return self._cheapest(points, policy().min_exchange_rate, self._most_slowdown)

    def timely(self, points: Sequence[P]) -> P:
        """The best point in the time that is accepted even if the peak does not halve."""
        return self._cheapest(points, policy().exchange_rate, policy().usual_slowdown)

    @property
    def most_seconds(self) -> float:
        return self._most_slowdown * self.unrewritten.seconds

    @property
    def _most_slowdown(self) -> float:
        if self.budget is None:
            return policy().halving_slowdown
        return policy().min_slowdown if self.budget == "min" else math.inf

    def _by_default(self, points: Sequence[P]) -> P:
        """A slow point only if it halves the peak, and no timely one does."""
        usual = self.timely(points)
        halving = [point for point in points if 2 * point.peak <= self.unrewritten.peak]
        if not halving or (usual in halving and usual.seconds <= policy().usual_slowdown * self.unrewritten.seconds):
            return usual
        slow = self._cheapest(halving, policy().exchange_rate, policy().halving_slowdown)
        return self._cheapest([usual, slow], policy().halving_exchange_rate, policy().halving_slowdown)

    def _cheapest(self, points: Sequence[P], rate: float, slowdown: float) -> P:
        limit = max(slowdown * self.unrewritten.seconds, min(point.seconds for point in points))
        timely = [point for point in points if point.seconds <= limit]
        lean = [point for point in timely if point.peak <= self.unrewritten.peak] or timely
        effort = policy().effort
        return min(lean, key=lambda x: math.log(x.peak + 1) + rate * math.log(x.seconds) + effort * x.effort)
