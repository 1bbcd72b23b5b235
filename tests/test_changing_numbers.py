"""Arithmetic on a rate or a counter stays outside the graph, and code that still compiles at every step is stopped."""

import inspect
import math

import pytest
import torch
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes
from tests.training import compilations, compiled, decaying, reasons


class ByRule(torch.optim.Optimizer):
    def __init__(self, weights, rule):
        super().__init__(weights, {"lr": 0.1})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                self.rule(weight, group["lr"], group["count"], self.state[weight])


def stepped(rule, prepare=lambda optimizer: optimizer, steps=7, width=8, count=1, dtype=torch.float32):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(width, width, dtype=dtype)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = ByRule(weights, rule)
    schedule = decaying(prepare(optimizer))
    for _ in range(steps):
        optimizer.step()
        schedule.step()
    return optimizer


def assert_steps_like_eager(rule, prepare=compiled, **sizes):
    """Returns the number of compilations, and the optimizer."""
    eager, before = stepped(rule, **sizes), compilations()
    ours = stepped(rule, prepare, **sizes)
    torch.testing.assert_close(ours.param_groups[0]["params"], eager.param_groups[0]["params"])
    torch.testing.assert_close(ours.state_dict()["state"], eager.state_dict()["state"])
    return compilations() - before, ours


def through_math(p, lr, t, state):
    warm = min(1, t / 4) * max(lr, 1e-9) * math.exp(-lr) / (1 - math.pow(0.9, t))
    p.add_(p.grad, alpha=-warm * math.atan2(lr, t) * math.log(t + 1, 10) * round(lr, 3))
    if math.isfinite(warm) and math.erf(lr) > 0:
        p.mul_(1 - abs(math.copysign(lr, -1)) * math.cos(math.pi * t / 50))


def through_data(p, lr, t, state):
    p.data.mul_(1 - lr * 0.1)
    p.data /= 1 + lr / t
    p.data.clamp_(max=1 + lr)
    p.data.addcmul_(p.grad, p.grad, value=-lr)


def into_other_ops(p, lr, t, state):
    change = torch.add(p.grad / t, p, alpha=lr, out=torch.empty_like(p))
    change.masked_fill_(p > 1, lr)
    torch.mul(change, lr, out=change)
    change[0, :3] = torch.tensor([lr, 2.0, lr / t])
    p.sub_(torch.where(p < 0, change, lr) * torch.full_like(p, lr) * torch.tensor(lr))


@pytest.mark.parametrize("rule", [through_math, through_data, into_other_ops])
def test_a_changing_number_compiles_nothing(rule):
    count, optimizer = assert_steps_like_eager(rule)
    assert count == 2
    assert not reasons(lowtide.explain(optimizer), "capture")


@pytest.mark.parametrize("error_at", [(1, 2, 3), (4,)], ids=["at first", "later"])
def test_a_handled_error_takes_its_handler_at_the_steps_where_eager_does(error_at):
    first, last = error_at[0], error_at[-1]

    def rule(p, lr, t, state):
        mass = lr * (max(first - t, 0) + max(t - last, 0))
        try:
            share = lr * lr / mass
        except ZeroDivisionError:
            share = 0.75
        p.lerp_(p.grad, share)

    count, optimizer = assert_steps_like_eager(rule)
    assert count == 3
    assert not reasons(lowtide.explain(optimizer), "capture")


def test_a_formatted_number_is_eagers_text():
    def rule(p, lr, t, state):
        p.mul_(1 - lr)
        state["note"] = f"{t:3}: {lr:.3f}, {lr * t!r}"

    before = compilations()
    assert [*stepped(rule, compiled).state.values()] == [*stepped(rule).state.values()]
    assert compilations() - before == 2


def test_an_unhandled_error_is_eagers():
    def rule(p, lr, t, state):
        p.mul_(math.sqrt(3.5 - t))

    with pytest.raises(ValueError, match=r"math domain error|nonnegative"):
        stepped(rule, compiled)


def test_a_total_that_stays_zero_at_first_costs_no_compilation_later():
    def rule(p, lr, t, state):
        seen["total"] = seen["total"] + lr * max(0, t - 4)
        p.mul_(1 - seen["total"])

    def prepare(optimizer):
        nonlocal seen
        seen = optimizer.param_groups[0]
        seen["total"] = 0.0
        return compiled(optimizer)

    seen, before = {}, compilations()
    assert stepped(rule, prepare).param_groups[0]["total"] > 0
    assert compilations() - before == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_in_place_takes_no_temporary(dtype):
    def rule(p, lr, t, state):
        p.lerp_(p.grad, weight=1 / (t + 1))
        p.addcmul_(p.grad, p.grad, value=lr)

    _, optimizer = assert_steps_like_eager(rule, steps=3, width=256, dtype=dtype)
    assert working_bytes(optimizer.step) < 1024


def test_a_whole_step_that_compiles_at_every_call_is_stopped_at_its_line():
    def shifted(x, count):
        for _ in range(count):
            x = x + 1
        return x

    run, x, before = compiled(lambda x, count: shifted(x, count), strict=False), torch.zeros(()), compilations()
    line = inspect.getsourcelines(shifted)[1] + 1
    with pytest.warns(lowtide.LowtideWarning, match=rf"at every step.*test_changing_numbers.py:{line}\b"):
        results = [run(x, count).item() for count in range(2, 16)]
    assert results == list(range(2, 16))
    assert compilations() - before <= 9
