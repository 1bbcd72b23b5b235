"""The time-limited search: start from the greedy plan and keep whatever improves on it."""

from contextlib import suppress
from random import Random

from lowtide.offsets.greedy import plan_greedy
from lowtide.offsets.problem import Problem
from lowtide.offsets.reorder import improve_by_reordering
from lowtide.offsets.restarts import improve_by_backtracking

# One run of branch and bound takes quadratic time. Above this it would seldom finish, while a skyline still does.
MAX_BUFFERS_TO_BACKTRACK = 2500


def plan_search(problem: Problem, seed: int, deadline: float) -> list[int]:
    greedy = plan_greedy(problem)
    if greedy.height == problem.lower_bound:
        return greedy.offsets
    improve = improve_by_backtracking if len(problem.buffers) <= MAX_BUFFERS_TO_BACKTRACK else improve_by_reordering
    best = greedy.offsets
    with suppress(TimeoutError):
        for offsets in improve(problem, greedy, Random(seed), deadline):
            best = offsets
    return best
