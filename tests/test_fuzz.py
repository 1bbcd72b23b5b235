"""A short seeded run of the fuzzer, and proof that it catches planted bugs."""

import gc
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lowtide
from tests import planted
from tools.fuzz import __main__ as command
from tools.fuzz.campaign import run_seed
from tools.fuzz.check import Outcome, check
from tools.fuzz.network import FORWARD, Layer, Network
from tools.fuzz.program import WHOLE_STEP
from tools.fuzz.shrink import shrink

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def first_fault():
    runs = (run_seed(seed) for seed in range(30))
    found = next(((program, outcome) for program, outcome in runs if outcome.fault == "differs from eager"), None)
    assert found, "no program showed the bug"
    return found


def test_random_programs_are_the_same_as_eager():
    fired, steps = set(), set()
    for seed in (*range(7), 16):
        program, outcome = run_seed(seed)
        assert outcome.fault is None, f"seed {seed} {outcome.fault}: {outcome.detail}\n{program.source()}"
        fired |= outcome.rules
        steps.add(program.step)
    assert {"contract", "keep_factors", "recompute", "reuse", "schedule", "shard"} <= fired
    assert WHOLE_STEP in steps


def test_random_networks_are_the_same_as_eager():
    for seed in (23, 25, 26):
        network, outcome = run_seed(seed, brief=True)
        assert isinstance(network, Network)
        assert outcome.fault is None, f"seed {seed} {outcome.fault}: {outcome.detail}\n{network.source()}"


NORMED = Network(
    form="rows",
    data="like(torch.randn(S))",
    body=(Layer("nn.BatchNorm1d(W)"), Layer(None, "x * 2")),
    head=None,
    tail=(),
    statements=(FORWARD, "seen.append(out)", "out.sum().backward()", "out.view(-1)"),
    narrow=4,
    wide=4,
    batches=(3,),
    target="module",
    dtype="float64",
    options={"executor": "aten"},
)


def in_place_of_lowtide(monkeypatch, hook):
    monkeypatch.setattr(lowtide, "apply_passes", lambda model, **_: model.register_forward_hook(hook) and model)


@pytest.mark.parametrize(
    ("hook", "sign"),
    [
        (lambda model, *_: setattr(model.body0, "running_mean", torch.zeros(4).double()), "running_mean"),
        (lambda _, __, outputs: (outputs[0].repeat_interleave(2, 1)[:, ::2], outputs[1]), "seen[0].stride()"),
        (lambda _, __, outputs: (outputs[0].detach(), outputs[1]), "where eager raises []"),
        (lambda *_: np.random.seed(5), "NumPy's generator"),
        (lambda *_: random.seed(5), "Python's generator"),
    ],
    ids=["buffer", "strides", "error", "numpy", "python"],
)
def test_all_that_a_network_leaves_behind_is_compared(monkeypatch, hook, sign):
    in_place_of_lowtide(monkeypatch, hook)
    assert sign in check(NORMED).detail


def test_a_failing_network_is_shrunk(monkeypatch):
    in_place_of_lowtide(monkeypatch, lambda *_: random.seed(5))
    smaller, _ = shrink(NORMED, check(NORMED))
    assert (smaller.body, smaller.statements) == ((), (FORWARD,))


def test_a_campaign_resumes_from_its_ledger(tmp_path, monkeypatch, capsys):
    def campaign(count):
        monkeypatch.setattr(sys, "argv", ["fuzz", "--count", str(count), "--ledger", str(tmp_path / "ledger")])
        with pytest.raises(SystemExit):
            command.main()

    def run_seed(seed, *_):
        ran.append(seed)
        return SimpleNamespace(step=WHOLE_STEP), Outcome(rules=frozenset({"shard"}))

    ran = []
    monkeypatch.setattr(command, "run_seed", run_seed)
    for module, setter in ((torch, "set_num_threads"), (gc, "set_threshold")):  # they would outlast the test
        monkeypatch.setattr(module, setter, lambda _: None)
    campaign(2)
    campaign(3)
    assert ran == [0, 1, 2]
    assert ["shard", "1", "2"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("plant", [planted.start_sums_near_zero, planted.overwrite_live_values])
def test_a_planted_bug_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    program, _ = first_fault()
    monkeypatch.undo()
    assert check(program).fault is None


def test_a_failing_program_is_shrunk(monkeypatch):
    planted.drop_the_last_shard(monkeypatch)
    program, outcome = first_fault()
    smaller, still = shrink(program, outcome, attempts=8)
    assert still.fault == outcome.fault == "differs from eager"
    assert len(smaller.source()) < len(program.source())
    assert len(smaller.body) < len(program.body)
