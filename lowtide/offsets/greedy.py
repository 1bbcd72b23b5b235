"""The greedy planner: the best skyline over a few fixed orders."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lowtide.offsets.problem import Problem
from lowtide.offsets.skyline import fill_skyline


class Layout(NamedTuple):
    height: int
    offsets: list[int]
    order: list[int]


def plan_greedy(problem: Problem) -> Layout:
    layouts = []
    for order in preference_orders(problem):
        offsets = fill_skyline(problem, order)
        layouts.append(Layout(problem.height(offsets), offsets, order))
        if layouts[-1].height == problem.lower_bound:
            break
    return min(layouts, key=lambda layout: layout.height)


def preference_orders(problem: Problem) -> Iterator[list[int]]:
    buffers = problem.buffers
    # Nested lifetimes stack without a gap when the outermost goes first, seen from either end of time.
    yield _ascending([(lower, -upper, -size) for lower, upper, size in buffers])
    yield _ascending([(-upper, lower, -size) for lower, upper, size in buffers])
    # Buffers that are live in the fullest sections have the least room to spare.
    yield _ascending(
        [(-load, b.lower - b.upper, -b.size) for load, b in zip(_heaviest_loads(problem), buffers, strict=True)]
    )
    yield _ascending([(lower - upper, -size) for lower, upper, size in buffers])
    yield _ascending([((lower - upper) * size,) for lower, upper, size in buffers])


def _ascending(keys: Sequence[tuple[int, ...]]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def _heaviest_loads(problem: Problem) -> list[int]:
    """The largest section load within each buffer's lifetime."""
    maxima = [problem.loads]  # maxima[k][s] covers the 2**k sections from s.
    while (width := 1 << (len(maxima) - 1)) < len(maxima[-1]):
        maxima.append(list(map(max, maxima[-1], maxima[-1][width:])))
    heaviest = []
    for lower, upper, _ in problem.buffers:
        level = (upper - lower).bit_length() - 1
        heaviest.append(max(maxima[level][lower], maxima[level][upper - (1 << level)]))
    return heaviest
