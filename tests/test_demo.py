"""The demo's own logic, with stand-ins for the compilers. `make wheel-check` runs it for real."""

import dataclasses
import sys

import pytest
import torch

from lowtide.cli import main
from lowtide.demo import run, task


@pytest.fixture
def systems(monkeypatch):
    small = dataclasses.replace(task.built_in_task(), batch_size=1)
    monkeypatch.setattr(task, "built_in_task", lambda: small)
    monkeypatch.setattr(run, "SYSTEMS", dict.fromkeys(run.SYSTEMS, run.SYSTEMS["eager"]))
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


def test_too_few_steps_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--steps", "2"])
    assert "at least 3" in capsys.readouterr().err
