"""Which trade of time for memory each budget takes."""

from typing import NamedTuple

import pytest

from lowtide.search.objective import Objective


class Point(NamedTuple):
    peak: int
    seconds: float
    effort: int = 0


UNREWRITTEN = Point(1000, 1.0)


@pytest.mark.parametrize(
    ("budget", "points", "best"),
    [
        pytest.param(None, [Point(970, 1.01), Point(900, 1.09)], 0, id="each percent of time must buy two"),
        pytest.param(None, [Point(480, 1.1), Point(50, 1.2)], 0, id="a timely plan that halves the peak stands"),
        pytest.param(None, [Point(950, 1.01), Point(200, 1.3)], 1, id="a slow plan where no timely one saves much"),
        pytest.param(None, [Point(640, 1.04), Point(360, 1.16)], 1, id="a slow plan where no timely one halves"),
        pytest.param(None, [Point(900, 1.02), Point(510, 1.12)], 0, id="a slow plan must halve the peak"),
        pytest.param(None, [Point(520, 1.02), Point(490, 1.4)], 0, id="a slow plan must be worth more than the timely"),
        pytest.param(None, [Point(900, 1.02), Point(400, 1.2), Point(380, 1.3)], 1, id="slow plans pay the usual rate"),
        pytest.param(None, [Point(950, 1.01), Point(10, 1.46)], 0, id="never past 1.45"),
        pytest.param("min", [Point(400, 1.1), Point(300, 1.5), Point(10, 1.51)], 1, id="min"),
        pytest.param(350, [Point(400, 1.1), Point(300, 2.0), Point(10, 3.0)], 1, id="the fastest that fits"),
    ],
)
def test_the_choice(budget, points, best):
    assert Objective(budget, UNREWRITTEN).best([UNREWRITTEN, *points]) is points[best]
