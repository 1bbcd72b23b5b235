"""The examples learn their tasks."""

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
