"""Many short runs of branch and bound, since one early mistake can trap a long one."""

from collections.abc import Iterator
from random import Random

from lowtide.offsets.backtrack import Backtracker, NoFit
from lowtide.offsets.greedy import Layout, preference_orders
from lowtide.offsets.problem import Problem

_STEPS_PER_BUFFER = 5  # The shortest run: enough to place everything and to undo a few mistakes.
_STEP_GROWTH = 10  # Runs lengthen slowly, so that in time one is long enough for a proof.
_LOWER_BOUND_CHANCE = 0.3  # The tightest capacity prunes the hardest, so it is often the easiest to meet.
_ORDER_NOISE = 0.2  # How far a buffer may drift in the order, as a share of its length.


def improve_by_backtracking(problem: Problem, start: Layout, random: Random, deadline: float) -> Iterator[list[int]]:
    """Yield ever lower offsets until none lower can exist. Raises `TimeoutError` past the deadline."""
    best, lower_bound = start.height, problem.lower_bound
    orders = list(preference_orders(problem))
    trouble = [1.0] * len(problem.loads)
    max_steps = _STEPS_PER_BUFFER * len(problem.buffers)
    while best > lower_bound:
        if random.random() < _LOWER_BOUND_CHANCE:
            capacity = lower_bound
        else:
            capacity = random.randrange((lower_bound + best) // 2, best)
        order = _perturb(random.choice(orders), random)
        trouble = [(count + 1) / 2 for count in trouble]  # Old dead ends fade.
        max_steps += _STEP_GROWTH
        result = Backtracker(problem, capacity, order, trouble).run(max_steps, deadline)
        if result is NoFit.IMPOSSIBLE:
            lower_bound = capacity + 1
        elif result is not NoFit.OUT_OF_STEPS:
            best = problem.height(result)
            yield result


def _perturb(order: list[int], random: Random) -> list[int]:
    reach = _ORDER_NOISE * len(order)
    positions = {index: position + random.random() * reach for position, index in enumerate(order)}
    return sorted(positions, key=positions.__getitem__)
