"""The examples learn their tasks."""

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
    assert fine_tune.step_mib(ours) <= fine_tune.step_mib(alone)
