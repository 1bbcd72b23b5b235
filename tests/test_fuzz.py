"""A short seeded run of the fuzzer, and proof that it catches planted bugs."""

import pytest

from tests import planted
from tools.fuzz.campaign import run_seed
from tools.fuzz.check import check
from tools.fuzz.shrink import shrink

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def first_fault():
    runs = (run_seed(seed) for seed in range(30))
    found = next(((program, outcome) for program, outcome in runs if outcome.fault), None)
    assert found, "no program showed the bug"
    return found


def test_random_programs_are_the_same_as_eager():
    fired = set()
    for seed in range(12):
        program, outcome = run_seed(seed)
        assert outcome.fault is None, f"seed {seed} {outcome.fault}: {outcome.detail}\n{program.source()}"
        fired |= outcome.rules
    assert {"shard", "recompute", "reuse"} <= fired


@pytest.mark.parametrize("plant", [planted.start_sums_near_zero, planted.overwrite_live_values])
def test_a_planted_bug_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    program, outcome = first_fault()
    assert outcome.fault == "differs from eager"
    monkeypatch.undo()
    assert check(program).fault is None


def test_a_failing_program_is_shrunk(monkeypatch):
    planted.drop_the_last_shard(monkeypatch)
    program, outcome = first_fault()
    smaller, still = shrink(program, outcome, attempts=8)
    assert still.fault == outcome.fault == "differs from eager"
    assert len(smaller.source()) < len(program.source())
    assert len(smaller.body) < len(program.body)
