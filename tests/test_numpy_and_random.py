"""NumPy's and Python's numbers are eager's, in value and in type, and come from their own generators."""

import random

import numpy as np
import pytest
import torch

from tests.scenarios import assert_plays_like_eager
from tests.training import compilations, compiled

X = torch.linspace(1, 2, 6)


def spans_to_mask(x, own):
    mask = np.zeros(6, dtype=bool)
    for start in np.random.choice(np.arange(5), int(1.5 + np.random.rand(1).item()), replace=False):
        mask[start : start + 2] = True
    return x * torch.tensor(mask)


DRAWS = {
    "NumPy's number": lambda x, own: x * np.random.uniform(1, 2) + np.random.randint(9),
    "NumPy's array": lambda x, own: x[np.random.permutation(6)] + torch.from_numpy(np.random.randn(6)),
    "NumPy's seed": lambda x, own: (np.random.seed(3), x * np.random.rand())[1],
    "NumPy's generator": lambda x, own: x * own["numpy"].normal(),
    "spans": spans_to_mask,
    "Python's number": lambda x, own: x * random.uniform(1, 2) + random.randint(0, 9),
    "Python's branch": lambda x, own: x * random.gauss(0, 1) if random.random() < 0.5 else x.roll(random.randrange(6)),
    "Python's number, returned": lambda x, own: (x + 1, repr(3 * random.uniform(0, 1))),
    "Python's number and a loss": lambda x, own: x.sum().bfloat16() * random.uniform(0, 1),
    "Python's generator": lambda x, own: x * own["python"].random() + own["python"].randint(0, 99),
    "Python's generator without a seed": lambda x, own: x * (random.Random().random() != own["python"].random()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_eagers(name):
    def scenario(prepare):
        np.random.seed(0)
        own, draw = {"numpy": np.random.default_rng(0), "python": random.Random(0)}, prepare(DRAWS[name])
        return [draw(X, own) for _ in range(4)], np.random.rand(), own["numpy"].random(), own["python"].random()

    assert_plays_like_eager(scenario)


def described(result):
    if isinstance(result, tuple | list):
        return [described(each) for each in result]
    return (result.dtype, result.tolist()) if isinstance(result, torch.Tensor) else (type(result), repr(result))


SCALARS = {
    "folded": lambda x, n: (x * 2, np.sqrt(2), 1.0 + np.log(2), np.prod(x.shape), np.float32(2) / 3, np.exp(1) > 2),
    "arithmetic": lambda x, n: (x * 2, n, 1 - n, 0.5 * n / 3, -n, abs(n), n > 2, float(n), max(n, 0), sum([n, n])),
    "operands": lambda x, n: (x * n, n * x, x.sum() * n, x.long() * n, x.bfloat16() + n),
    "tensors": lambda x, n: (x * torch.tensor(n), torch.as_tensor(n), torch.tensor([n, n])),
    "asked": lambda x, n: (x * n, isinstance(n, np.generic), isinstance(n, float), n.item(), type(n).__name__, f"{n}"),
    "functions": lambda x, n: (x * np.sqrt(n), np.exp(x[0].item()), np.mean([n, 1]), np.arange(3)[1], np.array(n)),
}


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, np.float64) for name in SCALARS), ("arithmetic", np.float32), ("asked", np.int64)]
)
def test_scalars_keep_their_types(name, kind):
    function = compiled(SCALARS[name])
    for number in map(kind, (2, 3, 5)):
        assert described(function(X, number)) == described(SCALARS[name](X, number))


def test_arrays_are_read_and_written_when_eager_does():
    def scenario(prepare):
        x = X.clone()
        shared, table = x.numpy(), np.arange(6.0)

        @prepare
        def step():
            x.add_(1)
            table[0] += shared[0]
            return x * torch.from_numpy(table) * len(table) + table.shape[0] + table.sum()

        return [step() for _ in range(3)], table.tolist()

    assert_plays_like_eager(scenario)


def test_constant_scalars_stay_in_the_graph():
    scale, before = np.sqrt(3), compilations()

    def scaled(x):
        x = x.sin() / np.sqrt(x.shape[-1]) * scale + np.finfo(np.float32).eps
        return x.cos().view(np.prod(x.shape) // 2, 2) * torch.tensor(np.log(2 * np.pi))

    torch.testing.assert_close(compiled(scaled)(X), scaled(X))
    assert compilations() - before == 1


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_rate_from_numpy_stops_compiling(kind):
    def scenario(prepare):
        weight = torch.nn.Parameter(X.clone())
        optimizer = prepare(kind([weight], weight_decay=0.1))
        for rate in np.cos(np.linspace(0, 1, 6)):
            optimizer.param_groups[0]["lr"], weight.grad = rate, X
            optimizer.step()
        return weight, type(optimizer.param_groups[0]["lr"]).__name__

    before = compilations()
    assert_plays_like_eager(scenario)
    assert compilations() - before <= 2
