"""Playing one scenario eagerly and through lowtide. A scenario takes `prepare` and returns what it observed."""

import random
from functools import partial

import torch

from lowtide.measure.results import snapshot
from tests.training import compiled


def outcome(function, *args):
    """What the call returns, or the name of the error that it raises."""
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def assert_plays_like_eager(scenario, **options):
    def play(prepare):
        torch.manual_seed(0)
        random.seed(0)
        return snapshot({"observed": scenario(prepare), "draws": (torch.rand(()), random.random())})

    eager, actual = play(lambda target: target), play(partial(compiled, **options))
    assert actual.keys() == eager.keys()
    for name, wanted in eager.items():
        if isinstance(wanted, torch.Tensor | float):
            message = partial("{}: {}".format, name)
            torch.testing.assert_close(actual[name], wanted, rtol=1e-4, atol=1e-5, equal_nan=True, msg=message)
        else:
            assert actual[name] == wanted, name
