"""What the `budget` option means: which of several (peak, time) points is the best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

USUAL_SLOWDOWN, HALVING_SLOWDOWN, MIN_SLOWDOWN = 1.1, 1.45, 1.5
# Each 1% of time must buy this many percent of the peak.
EXCHANGE_RATE = 2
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
            usual = self._cheapest(points, EXCHANGE_RATE, USUAL_SLOWDOWN)
            is_timely = usual.seconds <= USUAL_SLOWDOWN * self.unrewritten.seconds
            if is_timely and _halves(usual, self.unrewritten):
                return usual
            start = usual if is_timely else self.unrewritten
            slower = [point for point in points if _halves(point, start) and self._repays(point, start)]
            return self._cheapest([usual, *slower], EXCHANGE_RATE, HALVING_SLOWDOWN)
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

    def _repays(self, point: Point, usual: Point) -> bool:
        """Past the usual slowdown, the percents are those of the unrewritten step."""
        saved = (usual.peak - point.peak) / max(1, self.unrewritten.peak)
        return saved >= EXCHANGE_RATE * (point.seconds - usual.seconds) / self.unrewritten.seconds

    def _cheapest(self, points: Sequence[P], rate: float, slowdown: float) -> P:
        limit = max(slowdown * self.unrewritten.seconds, min(point.seconds for point in points))
        timely = [point for point in points if point.seconds <= limit]
        lean = [point for point in timely if point.peak <= self.unrewritten.peak] or timely
        return min(
            lean, key=lambda point: math.log(point.peak + 1) + rate * math.log(point.seconds) + _EFFORT * point.effort
        )


def _halves(point: Point, other: Point) -> bool:
    return 2 * point.peak <= other.peak
