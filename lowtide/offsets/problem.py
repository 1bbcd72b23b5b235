"""The reduced problem that the planners solve.

Time becomes *sections*: the moments at which a maximal set of buffers is live. Two buffers share a section exactly
when their lifetimes overlap. Sizes become multiples of one aligned *unit*, so every offset is aligned by construction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd

from lowtide.offsets.buffers import Buffer


@dataclass(frozen=True)
class Problem:
    buffers: list[Buffer]  # In sections and units; none is empty.
    loads: list[int]  # The live sum of each section.
    unit: int

    @property
    def lower_bound(self) -> int:
        return max(self.loads, default=0)

    def height(self, offsets: Sequence[int]) -> int:
        return max((offset + buffer.size for offset, buffer in zip(offsets, self.buffers, strict=True)), default=0)


def reduce_problem(buffers: Sequence[Buffer], alignment: int) -> Problem:
    lowers = {buffer.lower for buffer in buffers}
    uppers = {buffer.upper for buffer in buffers}
    section_at = {}
    sections = 0
    growing = False
    for time in sorted(lowers | uppers):
        if growing and time in uppers:  # The first death after a birth ends a maximal set.
            sections += 1
            growing = False
        growing = growing or time in lowers
        section_at[time] = sections

    padded = [buffer.size + -buffer.size % alignment for buffer in buffers]
    unit = gcd(*padded)
    reduced = [
        Buffer(section_at[b.lower], section_at[b.upper], size // unit) for b, size in zip(buffers, padded, strict=True)
    ]

    changes = [0] * (sections + 1)
    for lower, upper, size in reduced:
        changes[lower] += size
        changes[upper] -= size
    return Problem(reduced, list(accumulate(changes[:-1])), unit)
