"""Byte budgets: how they are written, that they hold when measured, and the error when none can."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from golden.deep import Classifier, Residual
from lowtide.measure.meter import working_bytes
from lowtide.options import parse_budget

ATEN = {"executor": "aten", "strict": True}


def perceptron():
    layers = [nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32)) for _ in range(3)]
    return Classifier(nn.Identity(), layers, nn.Linear(32, 200)), (torch.randn(1000, 32), torch.randint(200, (1000,)))


def resnet():
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    model = Classifier(nn.Identity(), [Residual(16, 16), Residual(16, 32)], head)
    return model, (torch.randn(8, 16, 32, 32), torch.randint(10, (8,)))


def measured(model, args, budget):
    lowtide.apply_passes(model, budget=budget, **ATEN)

    def step():
        model(*args).backward()
        model.zero_grad()

    report = lowtide.explain(model, *args)
    step()
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *args))
    return held + working_bytes(step, settle=False), report


@pytest.mark.parametrize("build", [pytest.param(perceptron, marks=pytest.mark.slow), resnet])
def test_budgets_hold_when_measured_and_a_lower_one_never_gives_a_higher_peak(build):
    model, args = build()
    highest, ample = measured(model, args, "1GiB")
    assert ample.slowdown <= 1.001
    assert not {rewrite.rule for rewrite in ample.rewrites} & {"shard", "recompute", "stream"}
    with pytest.raises(lowtide.BudgetError) as impossible:
        measured(model, args, 1024)
    lowest = impossible.value.lowest
    budgets = lowest, (lowest + highest) // 2
    peaks = [measured(model, args, budget)[0] for budget in budgets]
    assert peaks[0] <= budgets[0]
    assert peaks[1] <= budgets[1]
    assert peaks[0] <= peaks[1] < highest


def test_an_impossible_budget_raises_before_any_weight_changes():
    model = nn.Linear(64, 300)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model.state_dict())

    @lowtide.apply_passes(budget="100KiB", **ATEN)
    def step(x, target):
        F.cross_entropy(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(lowtide.BudgetError, match=r"100\.0 KiB cannot be met") as raised:
        step(torch.randn(200, 64), torch.randint(300, (200,)))
    message = str(raised.value)
    assert f"({raised.value.lowest} bytes)" in message
    assert "float32[" in message
    assert "tests/test_budget.py:" in message
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("written", "nbytes"),
    [
        ("6GiB", 6 << 30),
        ("6 GB", 6 * 10**9),
        ("6g", 6 << 30),
        ("1.5gb", 15 * 10**8),
        ("6e9", 6 * 10**9),
        (6e9, 6 * 10**9),
        (6 << 30, 6 << 30),
        ("512 MiB", 512 << 20),
    ],
)
def test_sizes_as_people_write_them(written, nbytes):
    assert parse_budget(written) == nbytes


@pytest.mark.parametrize("written", [0.5, "0.5", 6, 0, -1, "-6GiB", "six", "6 GiBs", "", True, float("nan"), [6]])
def test_what_is_no_size_gets_the_forms(written):
    with pytest.raises(ValueError, match=r'"min".*6 << 30.*"6GiB"'):
        lowtide.apply_passes(nn.Linear(2, 2), budget=written)
