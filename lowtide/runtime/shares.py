"""Divides a step's memory among its graphs. Their forwards run in order, and their backwards in reverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_BISECTIONS = 12


class Need(NamedTuple):
    """A plan's bytes above its inputs: the most at any time, and those that wait between forward and backward."""

    working: float
    saved: float

    def times(self, scale: float) -> Need:
        return Need(self.working * scale, self.saved * scale)


class Demand(NamedTuple):
    """A graph's need unrewritten, and in its leanest plan if that is known.

    `gap` are the bytes that the code before it adds, and `later` the gradients of later graphs, which its backward
    finds in memory.
    """

    most: Need
    least: Need | None
    gap: float
    later: float

    def within(self, share: float) -> Need:
        """The most that it needs when it is planned for that share of its unrewritten memory."""
        limit = share * self.most.working
        if self.least and limit <= self.least.working:
            return self.least
        return Need(limit, min(limit, self.most.saved))


def common_share(demands: Sequence[Demand], free: int) -> float:
    """The largest share of its unrewritten memory that every graph can have. 0 if the leanest plans do not fit."""
    if _peak(demands, 1) <= free:
        return 1
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _peak(demands, middle) <= free else (low, middle)
    return low


def _peak(demands: Sequence[Demand], share: float) -> float:
    waiting = peak = 0.0
    for demand in demands:
        need = demand.within(share)
        waiting += demand.gap
        peak = max(peak, waiting + demand.later + need.working)
        waiting += need.saved
    return peak
