"""The demo's own logic, with stand-ins for the compilers. `make wheel-check` runs it for real."""

import dataclasses
import re
import sys

import pytest
import torch

import lowtide
from lowtide import progress
from lowtide.cli import main
from lowtide.demo import run, task
from tests.test_progress import attach


@pytest.fixture
def systems(monkeypatch):
    small = dataclasses.replace(task.built_in_task(), batch_size=1)
    monkeypatch.setattr(task, "built_in_task", lambda: small)
    monkeypatch.setattr(run, "SYSTEMS", run.SYSTEMS | dict.fromkeys(run.USUAL_SYSTEMS, run.SYSTEMS["eager"]))
    return run.SYSTEMS


def demo(*args):
    return main(["demo", "--steps", "3", "--device", "cpu", *args])


def test_without_transformers_it_says_so_and_trains_the_built_in_model(systems, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert demo("--model", "distilbert/distilgpt2") == 0
    printed = capsys.readouterr().out
    assert "distilbert/distilgpt2 is not available" in printed
    assert "Training a small GPT" in printed
    assert "The losses agree" in printed


def test_a_wrong_gradient_fails_the_demo(systems, capsys):
    def with_wrong_gradient(model):
        model.head.weight.register_hook(torch.neg)
        return model

    systems["lowtide"] = with_wrong_gradient
    assert demo() == 1
    assert "DISAGREE: at step 2, lowtide" in capsys.readouterr().out


def test_only_the_peer_may_fail(systems, capsys):
    def broken(model):
        raise RuntimeError("no C++ compiler")

    systems["torch.compile"] = broken
    assert demo() == 0
    assert "left out, as it failed: no C++ compiler" in capsys.readouterr().out
    systems["lowtide"] = broken
    with pytest.raises(RuntimeError, match="compiler"):
        demo()


def test_checkpointing_runs_only_when_asked_for(systems, capsys):
    assert demo() == 0
    assert "checkpointing" not in capsys.readouterr().out
    assert demo("--systems", "checkpointing") == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\S+) .*\d% ", printed, re.MULTILINE) == ["eager", "checkpointing"]


def test_checkpointing_runs_each_layer_twice():
    model, runs = run.checkpointed(task.SmallGPT(10, 4)), []
    for block in model.blocks:
        block.qkv.register_forward_hook(lambda *_: runs.append(None))
    tokens = torch.zeros(1, 4, dtype=torch.long)
    model(tokens, tokens)["loss"].backward()
    assert len(runs) == 2 * len(model.blocks)


def test_each_budget_is_a_run_and_one_that_cannot_be_met_is_left_out(systems, monkeypatch, capsys):
    def apply_passes(model, budget):
        if budget == "1MiB":
            raise lowtide.BudgetError("no plan fits")
        return model

    monkeypatch.setattr(lowtide, "apply_passes", apply_passes)
    assert demo("--systems", "eager", "--budgets", "1MiB", "min") == 0
    printed = capsys.readouterr().out
    assert "left out: no plan fits" in printed
    assert re.findall(r"^lowtide, budget=(\S+) .*\d% ", printed, re.MULTILINE) == ["min"]


def test_a_slow_first_step_shows_its_progress(systems, monkeypatch):
    screen, seen = attach(monkeypatch, terminal=True, delay=0), []

    def slow_to_compile(model):
        def compile_once(*_):
            hook.remove()
            with progress.progress("planning"):
                seen.append(screen.shows(" > planning"))

        hook = model.register_forward_pre_hook(compile_once)
        return model

    systems["lowtide"] = slow_to_compile
    assert demo("--systems", "lowtide") == 0
    assert seen == [True]


def test_a_bad_budget_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--budgets", "half"])
    assert "is not a size" in capsys.readouterr().err


def test_too_few_steps_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--steps", "2"])
    assert "at least 3" in capsys.readouterr().err
