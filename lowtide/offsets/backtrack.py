"""Branch and bound: do the buffers fit within a given capacity?

The arena fills from the bottom up. Each section (see `problem.py`) has a *floor*, below which nothing more is placed.
It also has *spare* room: the capacity, less the floor and the buffers still to come. A *valley* is a level stretch of
floor between higher walls.

The search picks one section of a valley, and branches on which buffer lies on its floor, or none. Choosing none uses up
spare room, and a branch that would need more than there is gets pruned. The branches cover every solution, so if they
all fail, the buffers cannot fit.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, groupby
from math import inf
from operator import or_
from time import monotonic
from typing import NamedTuple

from lowtide.offsets.problem import Problem


class NoFit(Enum):
    IMPOSSIBLE = auto()
    OUT_OF_STEPS = auto()


class _Valley(NamedTuple):
    start: int
    end: int
    floor: int
    left_wall: int
    right_wall: int
    candidates: int  # The bits of the unplaced buffers that fit between the walls.

    @property
    def depth(self) -> int:
        return min(self.left_wall, self.right_wall) - self.floor

    @property
    def with_walls(self) -> int:
        return _section_bits(max(self.start - 1, 0), self.end + 1)


@dataclass
class _Step:
    # Applies a branch, yields the sections it changed, and undoes it when resumed or closed.
    branches: Generator[int, None, None]
    blamed: int  # The sections that explain why the branches tried so far failed.
    changed: int = 0


class Backtracker:
    """One attempt to fit the buffers into one capacity.

    `trouble` counts each section's dead ends. Attempts share it, so that later ones decide the hard sections first.
    """

    def __init__(self, problem: Problem, capacity: int, order: Sequence[int], trouble: list[float]) -> None:
        sections = len(problem.loads)
        self._capacity = capacity
        self._trouble = trouble
        self._order = order
        self._buffers = [problem.buffers[index] for index in order]  # Sets of them are integers, a bit for each.
        self._offsets = [0] * len(order)
        self._unplaced = (1 << len(order)) - 1
        self._floors = [0] * sections
        self._spare = [capacity - load for load in problem.loads]

        starting, ending = [0] * (sections + 1), [0] * (sections + 1)
        for bit, (lower, upper, _) in enumerate(self._buffers):
            starting[lower] |= 1 << bit
            ending[upper] |= 1 << bit
        self._starting_from = list(accumulate(reversed(starting), or_))[::-1]
        self._ending_by = list(accumulate(ending, or_))
        self._live_in = [self._unplaced & ~(self._starting_from[s + 1] | self._ending_by[s]) for s in range(sections)]

    def run(self, max_steps: int, deadline: float = inf) -> list[int] | NoFit:
        """Return offsets within the capacity, or why there are none. Raises `TimeoutError` past the deadline."""
        path: list[_Step] = []
        for _ in range(max_steps):
            if monotonic() > deadline:
                raise TimeoutError
            path.append(self._next_step())
            if not self._advance(path):
                return NoFit.IMPOSSIBLE
            if not self._unplaced:
                return self._offsets
        return NoFit.OUT_OF_STEPS

    def _advance(self, path: list[_Step]) -> bool:
        """Apply the next untried branch, backing up as far as needed. Returns whether one was left."""
        while path:
            step = path[-1]
            step.changed = next(step.branches, 0)
            if step.changed:
                return True
            path.pop()
            # A choice that changed none of the blamed sections cannot be the cause, so its siblings would fail too.
            while path and not path[-1].changed & step.blamed:
                path.pop().branches.close()
            if path:
                path[-1].blamed |= step.blamed
        return False

    def _next_step(self) -> _Step:
        """Make a forced move if there is one; otherwise branch where choices are few and dead ends were many."""
        live_in, spare, trouble = self._live_in, self._spare, self._trouble
        least = inf
        for valley in self._valleys():
            candidates = valley.candidates
            for section in range(valley.start, valley.end):
                choices = (live_in[section] & candidates).bit_count()
                if not choices:
                    return _Step(self._give_up_uncovered(valley), valley.with_walls)
                freedom = (choices + (spare[section] > 0)) / trouble[section]
                if freedom < least:
                    least, chosen = freedom, (valley, section)
        valley, section = chosen
        return _Step(self._cover(valley, section), valley.with_walls)

    def _valleys(self) -> Iterator[_Valley]:
        start, left_wall = 0, self._capacity
        for floor, stretch in groupby(self._floors):
            end = start + len(list(stretch))
            right_wall = self._floors[end] if end < len(self._floors) else self._capacity
            if left_wall > floor < right_wall:
                candidates = self._unplaced & self._starting_from[start] & self._ending_by[end]
                yield _Valley(start, end, floor, left_wall, right_wall, candidates)
            start, left_wall = end, floor

    def _cover(self, valley: _Valley, section: int) -> Generator[int, None, None]:
        covering = valley.candidates & self._live_in[section]
        distinct = {self._buffers[bit]: bit for bit in _set_bits(covering)}  # Equal buffers lead to equal subtrees.
        for bit in sorted(distinct.values(), key=lambda bit: -self._snugness(valley, bit)):
            lower, upper, size = self._buffers[bit]
            self._offsets[self._order[bit]] = valley.floor
            self._floors[lower:upper] = [valley.floor + size] * (upper - lower)
            self._unplaced ^= 1 << bit
            try:
                yield _section_bits(lower, upper)
            finally:
                self._unplaced ^= 1 << bit
                self._floors[lower:upper] = [valley.floor] * (upper - lower)

        # With nothing on its floor, the section's next buffer rests on a wall or on another candidate.
        gap = min([valley.depth, *(self._buffers[bit].size for bit in _set_bits(valley.candidates ^ covering))])
        yield from self._raise_floors({section: gap})

    def _snugness(self, valley: _Valley, bit: int) -> int:
        """Buffers that touch a wall, and better still end level with it, leave the simplest skyline."""
        lower, upper, size = self._buffers[bit]
        top = valley.floor + size
        left = (lower == valley.start) * (1 + (top == valley.left_wall))
        right = (upper == valley.end) * (1 + (top == valley.right_wall))
        return left + right

    def _give_up_uncovered(self, valley: _Valley) -> Generator[int, None, None]:
        """Raise the floor of each section that no candidate covers.

        Its remaining buffers all reach over a wall, so they lie at least that high. A finished section becomes a wall.
        """
        gaps = {
            section: valley.depth if self._live_in[section] & self._unplaced else self._spare[section]
            for section in range(valley.start, valley.end)
            if not self._live_in[section] & valley.candidates
        }
        return self._raise_floors(gaps)

    def _raise_floors(self, gaps: dict[int, int]) -> Generator[int, None, None]:
        for section, gap in gaps.items():
            if gap > self._spare[section]:
                self._trouble[section] += 1
                return
        changed = 0
        for section, gap in gaps.items():
            self._floors[section] += gap
            self._spare[section] -= gap
            changed |= 1 << section
        try:
            yield changed
        finally:
            for section, gap in gaps.items():
                self._floors[section] -= gap
                self._spare[section] += gap


def _section_bits(start: int, end: int) -> int:
    return (1 << end) - (1 << start)


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
