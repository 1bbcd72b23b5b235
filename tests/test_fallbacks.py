"""Code that ends up unrewritten says so once, shows in `explain`, and never passes for having met a byte budget."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import lowtide
from golden.optimizers import Branching
from lowtide import BudgetError, LowtideError, LowtideWarning, errors
from lowtide.capture import backend, update
from lowtide.capture.patches import settings
from tests.training import batch, compiled, reasons, trainer


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if each.category is LowtideWarning]


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(settings, "_RECOMPILE_LIMIT", 2)
    with torch._dynamo.config.patch(recompile_limit=2):
        yield


def by_name(x, name):
    return x * len(name)


@pytest.mark.usefixtures("low_limit")
def test_the_recompile_limit_warns_once_with_its_cause():
    run, x, results = compiled(by_name, strict=False), torch.ones(()), []
    (warning,) = said(lambda: results.extend(run(x, "a" * count).item() for count in range(1, 6)))
    assert results == [1, 2, 3, 4, 5]
    assert "recompile limit" in warning
    assert "== 'aa'" in warning
    assert "recompile limit" in reasons(lowtide.explain(run, x, "new"), "capture")
    assert not reasons(lowtide.explain(run, x, "a"), "capture")


@pytest.mark.usefixtures("low_limit")
@pytest.mark.parametrize("after_a_break", [False, True])
@pytest.mark.parametrize(
    ("options", "error"), [({"strict": True}, LowtideError), ({"strict": False, "budget": "1MiB"}, BudgetError)]
)
def test_the_recompile_limit_is_an_error_at_every_new_call(options, error, after_a_break):
    def broken(x, names):
        torch._dynamo.graph_break()
        return by_name(x, names[0])

    run, x = compiled(broken if after_a_break else lambda x, names: by_name(x, names[0]), **options), torch.ones(())
    run(x, ["a"]), run(x, ["ab"])
    for name in ("abc", "abcd"):
        with pytest.raises(error, match="recompile limit"):
            run(x, [name])
    assert run(x, ["ab"]) == 2


def view_of_a_subclass(options, monkeypatch):
    run, x = compiled(lambda x: (x.sin(), x.view(1, 2)), **options), TwoTensor(torch.ones(2), torch.ones(2))
    return lambda: run(x)


def failed_capture(options, monkeypatch):
    monkeypatch.setattr(backend, "read_joint", lambda *args, **kwargs: 1 / 0)
    run = compiled(lambda x: x.sin(), **options)
    return lambda: run(torch.ones(2))


def branching_optimizer(options, monkeypatch):
    t = trainer(Branching)
    t.model(*batch()).backward()
    monkeypatch.setattr(update, "can_record", lambda: False)  # as under a profiler
    return compiled(t.optimizer, **options).step


def break_in_a_loop(options, monkeypatch):
    head, x, y = nn.Linear(8, 1024), torch.randn(512, 8), torch.randint(1024, (512,))

    def step():
        for _ in range(2):
            loss = F.cross_entropy(head(x), y)
            torch._dynamo.graph_break()
            loss.backward()

    return compiled(step, **options)


def break_in_a_try_block(options, monkeypatch):
    head, x, y = nn.Linear(8, 1024), torch.randn(512, 8), torch.randint(1024, (512,))

    def step():
        try:
            loss = F.cross_entropy(head(x), y)
            torch._dynamo.graph_break()
        finally:
            head.zero_grad()
        return loss

    return compiled(step, **options)


FALL_BACKS = [view_of_a_subclass, failed_capture, branching_optimizer, break_in_a_loop, break_in_a_try_block]


@pytest.mark.parametrize("make", FALL_BACKS)
def test_a_fall_back_warns_once_and_then_breaks_a_byte_budget(make, monkeypatch):
    call = make({"strict": False}, monkeypatch)
    assert len(said(lambda: (call(), call()))) == 1
    call = make({"strict": False, "budget": "1MiB"}, monkeypatch)
    for _ in range(2):
        with pytest.raises(BudgetError, match="cannot be kept"):
            call()


def test_a_step_that_is_given_up_before_its_first_op_warns():
    def step(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = x.sin()

    (warning,) = said(lambda: compiled(step)(torch.ones(2)))
    assert "step runs eagerly" in warning


def test_a_loop_that_only_prints_is_no_fall_back():
    def show(values):
        for value in values:
            print(value)

    run = compiled(lambda x: show([x.sin()]))
    assert not said(lambda: run(torch.ones(2)))
