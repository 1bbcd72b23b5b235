"""Which point of a frontier each budget picks."""

import random
from typing import NamedTuple

import pytest

from lowtide.search.pick import Goal, front, pick, preferring


class Point(NamedTuple):
    peak: int
    seconds: float
    compilations: int = 0

    @property
    def working(self):
        return self.peak


UNREWRITTEN = Point(1000, 1.0)
SLOW = [Point(400, 1.1), Point(300, 2.0), Point(295, 9.0)]


@pytest.mark.parametrize(
    ("goal", "points", "best"),
    [
        pytest.param(Goal(), [Point(900, 1.02), Point(800, 1.2)], 0, id="a percent of time must buy 0.8"),
        pytest.param(Goal(), [Point(900, 1.02), Point(760, 1.2)], 1, id="and is then worth it"),
        pytest.param(Goal(), [Point(501, 1.13), Point(499, 1.3)], 0, id="half the peak is no cliff"),
        pytest.param(Goal(), [Point(950, 1.01), Point(100, 1.45)], 1, id="past 1.35 for a large saving"),
        pytest.param(Goal(), [Point(950, 1.01), Point(500, 1.45)], 0, id="but not for a smaller one"),
        pytest.param(Goal(), [Point(950, 1.01), Point(1, 1.51)], 0, id="and never past 1.5"),
        pytest.param(Goal(), [Point(500, 1.05, 1), Point(490, 1.07, 5)], 0, id="compile time breaks a tie"),
        pytest.param(Goal(), [Point(500, 1.05, 1), Point(480, 1.05, 50)], 1, id="and does nothing else"),
        pytest.param(Goal(beside=2000), [Point(900, 1.02), Point(760, 1.2)], 0, id="state dilutes a saving"),
        pytest.param(Goal(floor=600), [Point(590, 1.05), Point(100, 1.1)], 0, id="nothing is saved below the update"),
        pytest.param(Goal("min"), [Point(400, 1.1), Point(300, 1.5, 50), Point(10, 1.51)], 1, id="min"),
        pytest.param(Goal(350), SLOW, 1, id="the fastest that fits"),
        pytest.param(Goal(100), SLOW, 2, id="the lowest if none fits"),
        pytest.param(Goal(900, aims=(100,)), SLOW, 1, id="a missed aim is not worth any time"),
        pytest.param(Goal(297, aims=(100,)), SLOW, 2, id="but the budget is"),
    ],
)
def test_the_choice(goal, points, best):
    assert pick([UNREWRITTEN, *points], goal, UNREWRITTEN) is points[best]


@pytest.mark.parametrize("seed", range(50))
def test_budgets_keep_their_order_on_any_frontier(seed):
    draw = random.Random(seed)
    points = [Point(draw.randint(700, 1100), draw.uniform(1, 1.7), draw.randint(0, 9)) for _ in range(40)]
    points.append(UNREWRITTEN)

    def peak(budget):
        return pick(points, Goal(budget), UNREWRITTEN).peak

    peaks = [peak(budget) for budget in range(600, 1200, 7)]
    assert peaks == sorted(peaks)
    assert peak(peak(1)) == peak(peak(1) - 1) == peak(1) <= peak("min") <= peak(None) <= UNREWRITTEN.peak
    assert peak(1) <= 1.03 * min(point.peak for point in points)
    assert pick(points, Goal(2000), UNREWRITTEN).seconds <= 1.01


def test_a_front_has_no_point_that_another_beats():
    points = [Point(1000, 1.0), Point(1100, 1.2), Point(995, 1.3), Point(500, 1.4), Point(600, 1.5)]
    assert front(points) == [points[0], points[3]]


def test_a_test_can_ask_for_a_point():
    points = [UNREWRITTEN, Point(1200, 3.0, 7)]
    with preferring(lambda point: point.compilations == 7):
        assert pick(points, Goal(), UNREWRITTEN) is points[1]
    with preferring(lambda point: point.compilations == 8):
        assert pick(points, Goal(), UNREWRITTEN) is UNREWRITTEN
