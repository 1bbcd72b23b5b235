"""Turn an order of preference into offsets by filling the arena from the bottom up.

The skyline is the top of what is placed so far. Its lowest stretch takes the most preferred buffer whose lifetime fits
within it. If none fits, the stretch is given up and rises to its lower neighbour.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate
from math import inf
from operator import or_
from time import monotonic

from lowtide.offsets.problem import Problem

_MAX_MASKS = 2048  # A mask for every section would take quadratic memory.


class _Waiting:
    """The unplaced buffers as bits of an integer, the most preferred highest, so a query is a few word-wide ANDs."""

    def __init__(self, problem: Problem, order: Sequence[int]) -> None:
        self._buffers = problem.buffers
        self._index_of_bit = order[::-1]
        self._bits = (1 << len(order)) - 1
        self._stride = len(problem.loads) // _MAX_MASKS + 1
        starting = [0] * (len(problem.loads) // self._stride + 1)
        ending = starting.copy()
        for bit, index in enumerate(self._index_of_bit):
            lower, upper, _ = self._buffers[index]
            starting[lower // self._stride] |= 1 << bit
            ending[upper // self._stride] |= 1 << bit
        self._starting_from: list[int] = list(accumulate(reversed(starting), or_))[::-1]
        self._ending_by: list[int] = list(accumulate(ending, or_))

    def take_within(self, start: int, end: int) -> int | None:
        candidates = self._bits & self._starting_from[start // self._stride] & self._ending_by[end // self._stride]
        while candidates:
            bit = candidates.bit_length() - 1
            index = self._index_of_bit[bit]
            lower, upper, _ = self._buffers[index]
            if start <= lower and upper <= end:  # The masks are only exact to a stride.
                self._bits ^= 1 << bit
                return index
            candidates ^= 1 << bit
        return None


def fill_skyline(problem: Problem, order: Sequence[int], deadline: float = inf) -> list[int]:
    """Place every buffer, preferring those early in `order`. Raises `TimeoutError` past the deadline."""
    sections = len(problem.loads)
    waiting = _Waiting(problem, order)
    offsets = [0] * len(order)
    stretches = {0: (sections, 0)}  # start -> (end, height)
    start_of = {sections: 0}  # end -> start
    lowest = [(0, 0, sections)]

    def set_stretch(start: int, end: int, height: int) -> None:
        if end in stretches and stretches[end][1] == height:
            end = stretches.pop(end)[0]
        if start in start_of and stretches[start_of[start]][1] == height:
            start = start_of.pop(start)
        stretches[start] = (end, height)
        start_of[end] = start
        heappush(lowest, (height, start, end))

    unplaced = len(order)
    while unplaced:
        height, start, end = heappop(lowest)
        if stretches.get(start) != (end, height):  # Merged since it was queued.
            continue
        if monotonic() > deadline:
            raise TimeoutError
        del stretches[start], start_of[end]
        index = waiting.take_within(start, end)
        if index is None:
            neighbours = (start_of.get(start, -1), end)
            set_stretch(start, end, min(stretches[key][1] for key in neighbours if key in stretches))
            continue
        lower, upper, size = problem.buffers[index]
        offsets[index] = height
        unplaced -= 1
        set_stretch(lower, upper, height + size)
        if start < lower:
            set_stretch(start, lower, height)
        if upper < end:
            set_stretch(upper, end, height)
    return offsets
