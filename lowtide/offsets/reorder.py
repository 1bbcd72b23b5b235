"""Squeaky-wheel search: buffers that end up too high move forward in the order, and the skyline is filled again."""

from collections.abc import Iterator
from random import Random

from lowtide.offsets.greedy import Layout
from lowtide.offsets.problem import Problem
from lowtide.offsets.skyline import fill_skyline

_SIDESTEP_CHANCE = 0.05  # Keeping a worse order now and then is the way out of a local minimum.


def improve_by_reordering(problem: Problem, start: Layout, random: Random, deadline: float) -> Iterator[list[int]]:
    """Yield ever lower offsets until the lower bound is met. Raises `TimeoutError` past the deadline."""
    current, best, lower_bound = start, start.height, problem.lower_bound
    while best > lower_bound:
        too_high = random.randrange(lower_bound, current.height)
        # How far a buffer may move. The best distance varies by problem, so every scale gets tried.
        reach = len(current.order) ** random.random()
        positions = {
            index: position - random.random() * reach
            if current.offsets[index] + problem.buffers[index].size > too_high
            else position
            for position, index in enumerate(current.order)
        }
        order = sorted(positions, key=positions.__getitem__)
        offsets = fill_skyline(problem, order, deadline)
        height = problem.height(offsets)
        if height <= current.height or random.random() < _SIDESTEP_CHANCE:
            current = Layout(height, offsets, order)
        if height < best:
            best = height
            yield offsets
