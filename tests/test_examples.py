"""The examples learn their tasks."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import hessian_free, translation


def test_hessian_free_training_separates_the_spirals():
    losses = hessian_free.train(steps=16, executor="aten", strict=True)
    assert losses[0] > 0.8
    assert losses[-1] < 0.1


def test_the_translator_learns_words_and_copies_names():
    first, *_, last = translation.train(steps=40, window=8, executor="aten", budget="min", strict=True)
    assert last.loss < first.loss / 10
    assert last.statistics["right"] > 0.9 * last.count
    assert last.statistics["copied"] > 0.9 * last.statistics["names"]


@pytest.mark.slow
def test_fine_tuning_logs_what_trl_alone_logs_in_less_memory():
    from examples import fine_tune

    data = fine_tune.manual()
    alone, ours = (
        fine_tune.train("distilbert/distilgpt2", data, 2, 64, options)
        for options in (None, {"budget": "min", "executor": "aten", "strict": True})
    )
    expected, losses = ([row["loss"] for row in x.state.log_history if "loss" in row] for x in (alone, ours))
    assert losses == pytest.approx(expected, rel=1e-3)
    assert fine_tune.step_mib(ours) <= fine_tune.step_mib(alone) / 2


@pytest.mark.slow
def test_a_whole_model_trains_in_a_third_of_eagers_resident_memory():
    def figures(*flags):
        script = Path(translation.__file__).with_name("larger_than_memory.py")
        run = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout.splitlines()[-1]).values()

    (losses, resident), (expected, eagers) = figures(), figures("--without")
    assert losses == pytest.approx(expected, rel=1e-4)
    assert 3 * resident <= eagers


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
def test_two_ranks_learn_the_same_in_less_memory(wrapper):
    def figures(*flags):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        script = [Path(translation.__file__).with_name("many_ranks.py"), "--wrapper", wrapper, "--executor", "aten"]
        run = subprocess.run(
            [*launch, "--nproc-per-node", "2", *script, *flags], capture_output=True, text=True, check=False
        )
        assert run.returncode == 0, run.stderr
        return [float(each) for each in re.findall(r"\d+\.\d+", run.stdout.splitlines()[-1])]

    (*losses, peak), (*expected, eager_peak) = figures(), figures("--without")
    assert losses == pytest.approx(expected, abs=0.01)
    assert losses[1] < losses[0] - 1
    assert 4 * peak < eager_peak
