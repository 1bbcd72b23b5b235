"""`plan_offsets`: validate the request, run a planner and check its answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from numbers import Integral, Real
from time import monotonic
from typing import Literal, SupportsIndex, get_args

from lowtide.offsets.buffers import largest_live_sum, read_buffers
from lowtide.offsets.check import check_offsets
from lowtide.offsets.greedy import plan_greedy
from lowtide.offsets.problem import Problem, reduce_problem
from lowtide.offsets.search import plan_search

Method = Literal["no_reuse", "greedy", "search"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_TIME_LIMIT = 3.0


@dataclass(frozen=True)
class Plan:
    """An offset for each buffer, in input order, within an arena of `size` bytes."""

    offsets: tuple[int, ...]
    size: int
    largest_live_sum: int

    @property
    def ratio(self) -> float:
        """The size over the largest live sum; 1.0 means that nothing is wasted."""
        return self.size / self.largest_live_sum if self.largest_live_sum else 1.0


def plan_offsets(
    buffers: Iterable[Iterable[SupportsIndex]],
    alignment: int = 1,
    *,
    method: Method = "search",
    time_limit: float = DEFAULT_TIME_LIMIT,
    seed: int = 0,
) -> Plan:
    """Place buffers in one arena so that those live at the same time share no byte.

    Args:
        buffers: Integer rows of `(lower, upper, size)`, each live over `[lower, upper)`.
        alignment: Every offset is a multiple of this.
        method: `"no_reuse"` lays the buffers end to end. `"greedy"` is fast and deterministic. `"search"` improves on
            the greedy plan until it cannot be beaten or time runs out.
        time_limit: Seconds for the search, counted from the call. Its greedy start always runs to the end.
        seed: Fixes the sequence of plans that the search tries.
    """
    started = monotonic()
    _validate_options(alignment, method, time_limit, seed)
    rows = read_buffers(buffers)

    offsets = [0] * len(rows)
    occupying = [index for index, row in enumerate(rows) if row.size]
    if occupying:
        problem = reduce_problem([rows[index] for index in occupying], int(alignment))
        for index, offset in zip(occupying, _place(problem, method, int(seed), started + time_limit), strict=True):
            offsets[index] = offset * problem.unit

    size = max((offset + row.size for offset, row in zip(offsets, rows, strict=True)), default=0)
    check_offsets(rows, offsets, size, int(alignment))
    return Plan(tuple(offsets), size, largest_live_sum(rows))


def _place(problem: Problem, method: Method, seed: int, deadline: float) -> list[int]:
    if method == "no_reuse":
        return list(accumulate((buffer.size for buffer in problem.buffers[:-1]), initial=0))
    if method == "greedy":
        return plan_greedy(problem).offsets
    return plan_search(problem, seed, deadline)


def _validate_options(alignment: object, method: object, time_limit: object, seed: object) -> None:
    if isinstance(alignment, bool) or not isinstance(alignment, Integral) or int(alignment) < 1:
        raise ValueError(f"alignment must be a positive integer such as 1 or 256, got {alignment!r}")
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {', '.join(map(repr, METHODS))}")
    if not isinstance(time_limit, Real) or not 0 <= float(time_limit) < inf:
        raise ValueError(f"time_limit must be a finite number of seconds, 0 or more, got {time_limit!r}")
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be an integer, got {seed!r}")
