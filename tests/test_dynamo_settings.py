"""What switches Dynamo off, and what it would change in the whole process or leave out of a graph."""

import logging
import subprocess
import sys
import threading
from functools import cache, partial

import pytest
import torch
from torch import distributions
from torch.utils.flop_counter import FlopCounterMode

import lowtide
from lowtide import errors
from lowtide.capture.backend import Backend
from tests.scenarios import assert_plays_like_eager, outcome
from tests.training import Net, batch, compilations, compiled


@pytest.fixture(autouse=True)
def every_warning_is_new(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def is_compiled(loss):
    return type(loss.grad_fn).__name__ == "LowtideBackward"


SWITCHES = {
    "TORCH_COMPILE_DISABLE": partial(torch._dynamo.config.patch, disable=True),
    "force_eager": partial(torch.compiler.set_stance, "force_eager"),
    "TorchDispatchMode": partial(FlopCounterMode, display=False),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_what_switches_dynamo_off_is_named_and_does_not_last(name):
    model, limited = compiled(Net()), compiled(Net(), budget="1GiB")
    with SWITCHES[name]():
        with pytest.warns(lowtide.LowtideWarning, match=name):
            assert not is_compiled(model(*batch()))
        with pytest.raises(lowtide.BudgetError, match=name):
            limited(*batch())
    assert is_compiled(model(*batch()))


def test_the_older_variable_and_other_stances_are_named(monkeypatch):
    with torch.compiler.set_stance("eager_on_recompile"), pytest.warns(match="eager_on_recompile"):
        compiled(Net())(*batch())
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.warns(match="TORCHDYNAMO_DISABLE"):
        compiled(Net())(*batch())


@pytest.mark.slow
def test_the_first_compilation_leaves_the_checks_of_distributions_on():
    program = "import torch, lowtide; lowtide.apply_passes(abs); torch.distributions.Normal(0.0, -1.0)"
    assert "ValueError" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_distributions_check_their_arguments_inside_one_graph(monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)

    def likelihood(scale, logits, choice):
        prior, posterior = distributions.Normal(0.0, 1.0), distributions.Normal(scale.sin(), scale)
        divergence = distributions.kl_divergence(posterior, prior).sum() + posterior.rsample().sum()
        policy = distributions.Categorical(logits=logits)
        return divergence + (policy.log_prob(choice) + policy.entropy()).sum()

    def scenario(prepare):
        good, function = (torch.ones(2), torch.randn(2, 5), torch.tensor([0, 4])), prepare(likelihood)
        bad = (-good[0], *good[1:]), (good[0], good[1] * torch.nan, good[2]), (*good[:2], good[2] + 1)
        return [outcome(function, *call) for call in (good, *bad)]

    before = compilations()
    assert_plays_like_eager(scenario)
    assert compilations() - before == 1


def test_a_notice_is_logged_once_and_ends_no_graph(monkeypatch):
    logged = []
    monkeypatch.setattr(
        logging.Logger, "warning_once", cache(lambda _, text, *args: logged.append(text % args)), raising=False
    )
    logger, before = logging.getLogger("a library"), compilations()

    @compiled
    def padded(x):
        x = x.sin()
        logger.warning_once("padding")
        logger.warning_once("to %d", len(x))
        return x.cos()

    for length in (2, 2, 3, 4):
        padded(torch.ones(length))
    assert logged == ["padding", "to 2", "to 3", "to 4"]
    assert compilations() - before == 2


def test_compiling_does_not_rewind_another_threads_draws(monkeypatch):
    drawn, compile_graph = [], Backend.__call__

    def while_another_thread_draws(*args):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(())))
        thread.start()
        thread.join()
        return compile_graph(*args)

    monkeypatch.setattr(Backend, "__call__", while_another_thread_draws)
    drawn.append(compiled(torch.rand_like)(torch.ones(())))
    torch.manual_seed(0)
    assert drawn == [torch.rand(()), torch.rand(())]


def test_compiled_code_is_not_told_that_it_is_exported():
    compiled = lowtide.apply_passes(lambda x: x + torch.compiler.is_exporting(), executor="aten", strict=True)
    assert compiled(torch.zeros(())) == 0
