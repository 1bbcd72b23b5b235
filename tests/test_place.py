"""The placement planners and their check, against brute force. Clocks are faked, so nothing depends on speed."""

import dataclasses
from itertools import combinations, count, permutations
from random import Random

import pytest

from lowtide.offsets import METHODS, PlacementError, backtrack, check_offsets, plan, plan_offsets, search, skyline
from lowtide.offsets.buffers import read_buffers
from lowtide.offsets.problem import reduce_problem


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each look at the clock takes a millisecond, which turns a time limit into a count of steps."""
    ticks = count()
    for module in (plan, skyline, backtrack):
        monkeypatch.setattr(module, "monotonic", lambda: next(ticks) / 1000)
    return ticks


@pytest.fixture(params=["backtracking", "reordering"])
def either_search(request, monkeypatch):
    if request.param == "reordering":
        monkeypatch.setattr(search, "MAX_BUFFERS_TO_BACKTRACK", 0)


def nested(random):
    return [(depth, 40 - depth, random.randint(1, 50)) for depth in random.sample(range(20), 12)]


def equal(random):
    return [(3, 9, random.randint(1, 5)) for _ in range(12)]


def touching(random):
    return [(time, time + 1, random.randint(1, 50)) for time in random.sample(range(12), 12)]


def mixed(random, buffers=30):
    lowers = [random.randint(-5, 10) for _ in range(buffers)]
    return [(lower, lower + random.randint(1, 6), random.randint(0, 20)) for lower in lowers]


def jigsaw(random, pieces=60):
    """A rectangle cut into pieces: hard to put together, and known to fit without a gap."""
    buffers = [(0, 100, 1000)]
    while len(buffers) < pieces:
        buffers.sort(key=lambda buffer: (buffer[1] - buffer[0]) * buffer[2])
        lower, upper, size = buffers.pop()
        if size == 1 or (upper - lower > 1 and random.random() < 0.5):
            cut = random.randrange(lower + 1, upper)
            buffers += [(lower, cut, size), (cut, upper, size)]
        else:
            cut = random.randrange(1, size)
            buffers += [(lower, upper, cut), (lower, upper, size - cut)]
    return buffers


def hard_for_greedy():
    puzzles = (jigsaw(Random(seed)) for seed in range(100))
    return next(buffers for buffers in puzzles if plan_offsets(buffers, method="greedy").ratio > 1)


def training_step(random, layers=40):
    buffers = []
    for layer in range(layers):
        forward, backward = 2 * layer, 4 * layers - 2 * layer
        activation, gradient = (forward, backward + 1), (backward, 4 * layers + 4)
        temporaries = [(time, time + random.randint(1, 4)) for time in (forward, backward)]
        buffers += [(*lifetime, random.randint(1, 4096)) for lifetime in (activation, gradient, *temporaries)]
    return buffers


def overlaps(buffers, offsets):
    return any(
        max(a[0], b[0]) < min(a[1], b[1]) and max(at_a, at_b) < min(at_a + a[2], at_b + b[2])
        for (a, at_a), (b, at_b) in combinations(zip(buffers, offsets, strict=True), 2)
    )


def smallest_size(buffers):
    """Some order of dropping the buffers on one another gives an optimal plan."""

    def dropped(order):
        tops = {}
        for lower, upper, size in order:
            times = range(lower, upper)
            tops.update(dict.fromkeys(times, size + max(tops.get(time, 0) for time in times)))
        return max(tops.values())

    return min(map(dropped, permutations(buffers)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("alignment", [1, 3, 16])
@pytest.mark.parametrize("make", [nested, equal, touching, mixed])
def test_plans_are_valid(make, alignment, method):
    for seed in range(10):
        buffers = make(Random(seed))
        result = plan_offsets(buffers, alignment, method=method, time_limit=0.5)
        live_sums = [sum(size for lower, upper, size in buffers if lower <= time < upper) for time, _, _ in buffers]
        assert len(result.offsets) == len(buffers)
        assert not overlaps(buffers, result.offsets)
        assert all(offset >= 0 and offset % alignment == 0 for offset in result.offsets)
        assert result.size == max(offset + size for offset, (_, _, size) in zip(result.offsets, buffers, strict=True))
        assert result.largest_live_sum == max(live_sums)
        assert result.ratio == result.size / max(live_sums)


@pytest.mark.parametrize("make", [nested, equal, touching])
def test_greedy_wastes_nothing_on_simple_shapes(make):
    assert all(plan_offsets(make(Random(seed)), method="greedy").ratio == 1 for seed in range(20))


def test_no_reuse_lays_buffers_end_to_end():
    result = plan_offsets([(0, 1, 5), (1, 2, 8), (2, 3, 1)], 4, method="no_reuse")
    assert (result.offsets, result.size) == ((0, 8, 16), 17)


def test_training_steps_waste_at_most_two_percent():
    assert all(plan_offsets(training_step(Random(seed)), time_limit=5).ratio <= 1.02 for seed in range(5))


def test_coarse_masks_give_the_same_skyline(monkeypatch):
    buffers = jigsaw(Random(0))
    exact = plan_offsets(buffers, method="greedy")
    monkeypatch.setattr(skyline, "_MAX_MASKS", 3)
    assert plan_offsets(buffers, method="greedy") == exact


@pytest.mark.parametrize("alignment", [1, 16])
def test_search_improves_on_greedy_and_is_never_worse(either_search, alignment):
    savings = []
    for seed in range(6):
        buffers = jigsaw(Random(seed))
        greedy = plan_offsets(buffers, alignment, method="greedy")
        assert plan_offsets(buffers, alignment, time_limit=0) == greedy
        savings.append(greedy.size - plan_offsets(buffers, alignment).size)
    assert min(savings) >= 0
    assert max(savings) > 0


def test_search_repeats_with_its_seed(either_search):
    buffers = hard_for_greedy()
    assert plan_offsets(buffers, seed=7) == plan_offsets(buffers, seed=7)


def test_search_stops_at_its_time_limit(either_search, clock):
    assert plan_offsets(jigsaw(Random(0), pieces=300), time_limit=5).ratio > 1
    assert next(clock) in range(5000, 5005)


def test_search_stops_at_the_lower_bound(clock):
    buffers = hard_for_greedy()
    assert plan_offsets(buffers, time_limit=100).ratio == 1
    assert next(clock) < 50_000


def test_search_stops_once_it_proves_the_lower_bound_out_of_reach(clock):
    buffers = [(0, 2, 2), (0, 3, 2), (2, 4, 1), (3, 4, 1), (2, 5, 1), (3, 5, 1), (4, 6, 2), (5, 6, 2)]
    result = plan_offsets(buffers, time_limit=100)
    assert result.size == smallest_size(buffers) > result.largest_live_sum
    assert next(clock) < 1000


def test_backtracking_misses_no_solution():
    for seed in range(200):
        random = Random(seed)
        problem = reduce_problem(read_buffers(jigsaw(random, pieces=12)), alignment=1)
        order = random.sample(range(12), 12)
        offsets = backtrack.Backtracker(problem, problem.lower_bound, order, [1.0] * len(problem.loads)).run(10**6)
        assert not isinstance(offsets, backtrack.NoFit)
        check_offsets(problem.buffers, offsets, problem.lower_bound)


@pytest.mark.parametrize("method", METHODS)
def test_nothing_to_place(method):
    for buffers in ([], [(0, 1, 0), (0, 5, 0)]):
        result = plan_offsets(buffers, 8, method=method)
        assert (result.offsets, result.size, result.ratio) == ((0,) * len(buffers), 0, 1.0)


def test_any_iterable_and_huge_numbers():
    result = plan_offsets([time, time + 10**30, 2**70 + 1] for time in (0, 10**30))
    assert (result.offsets, result.size) == ((0, 0), 2**70 + 1)


def test_plans_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan_offsets([(0, 1, 1)]).size = 0


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ((2, 2, 1), "empty lifetime"),
        ((3, 2, 0), "empty lifetime"),
        ((0, 1, -1), "negative size"),
        *[(row, "three integers") for row in [(0, 1), (0, 1, 2, 3), (0, 1, 2.5), "012", None, 7, {0, 1, 2}]],
    ],
)
def test_bad_rows_are_named(row, reason):
    with pytest.raises(ValueError, match=f"buffer 1 .*{reason}"):
        plan_offsets([(0, 1, 1), row])


def test_buffers_must_be_iterable():
    with pytest.raises(TypeError, match="iterable of"):
        plan_offsets(None)


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("alignment", [0, -8, 1.5, "8", None, True]),
        ("method", ["best", None]),
        ("time_limit", [-1, float("nan"), float("inf"), "1", None]),
        ("seed", [None, 0.5]),
    ],
)
def test_bad_options_are_named(option, values):
    for value in values:
        with pytest.raises(ValueError, match=option):
            plan_offsets([], **{option: value})


def test_check_catches_exactly_the_planted_overlaps():
    outcomes = set()
    for seed in range(300):
        random = Random(seed)
        buffers = random.choice([nested, equal, touching, mixed])(random)
        result = plan_offsets(buffers, method="greedy")
        offsets = list(result.offsets)
        offsets[random.randrange(len(offsets))] = max(0, random.choice(offsets) + random.randint(-1, 1))
        outcomes.add(clashes := overlaps(buffers, offsets))
        if clashes:
            with pytest.raises(PlacementError, match="overlap"):
                check_offsets(buffers, offsets, size=10**6)
        else:
            check_offsets(buffers, offsets, size=10**6)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("offsets", "reason"), [([2], "misaligned"), ([-4], "outside"), ([8], "outside"), ([0, 4], "2 offsets for 1")]
)
def test_check_rejects_bad_offsets(offsets, reason):
    with pytest.raises(PlacementError, match=reason):
        check_offsets([(0, 1, 4)], offsets, size=11, alignment=4)


@pytest.mark.parametrize("method", METHODS)
def test_every_plan_is_checked(method, monkeypatch):
    monkeypatch.setattr(plan, "_place", lambda *_: [0, 0])
    with pytest.raises(PlacementError, match="buffers 0 and 1 overlap at time 1"):
        plan_offsets([(0, 2, 4), (1, 3, 4)], method=method)
