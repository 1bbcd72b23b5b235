"""Data that an ATen kernel rejects raises eager's error, although tracing decomposes that kernel or drops it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.graph.checks import InRange
from lowtide.measure.results import snapshot
from tests.scenarios import assert_plays_like_eager, outcome
from tests.training import batch, compiled, trainer

WIDTH = 32
GENERATED = pytest.param("inductor", marks=pytest.mark.slow)

# Each takes scores and labels, and fails if a label is 1000.
LOSSES = {
    "one_hot": lambda z, y: (F.one_hot(y, WIDTH) * z).sum(),
    "probabilities": lambda z, y: F.binary_cross_entropy(z.sigmoid() * (1 + y[:, None] // 999), z.detach().sigmoid()),
    "probabilities of NaN": lambda z, y: F.binary_cross_entropy(
        (z + (99 - y[:, None]).log()).sigmoid(), z.detach() * 0
    ),
    "soft targets": lambda z, y: F.binary_cross_entropy(z.sigmoid(), y[:, None].expand_as(z) / WIDTH),
    "floor division": lambda z, y: z.mean() * (y // (1000 - y)).sum(),
    "remainder": lambda z, y: z.mean() * torch.fmod(y, 1000 - y).sum(),
    "gather": lambda z, y: z.gather(1, y[:, None]).sum(),
    "embedding": lambda z, y: F.embedding(y, z.T).sum(),
    "embedding_bag": lambda z, y: F.embedding_bag(y[None], z.T).sum(),
    "take": lambda z, y: z.take(-y).sum(),
    "put": lambda z, y: z.put(y, z[:, 0], accumulate=True).sum(),
    "index_fill": lambda z, y: z.index_fill(1, -y, 0).sum(),
    "margin": F.multi_margin_loss,
    "unpooling": lambda z, y: F.max_unpool1d(z[None, None, :, 0], y[None, None], 6).sum(),
    "counted": lambda z, y: z[0, (y > 999).cumsum(0) * WIDTH].sum(),
    "argmax": lambda z, y: z[0, :8][(z + 99 * (torch.arange(WIDTH) == y.max() // 50)).argmax(-1)].sum(),
}


@pytest.mark.parametrize("executor", ["aten", GENERATED])
@pytest.mark.parametrize("name", LOSSES)
def test_a_step_raises_and_changes_nothing(name, executor):
    def scenario(prepare):
        t = trainer(partial(torch.optim.SGD, lr=0.1), model=partial(nn.Linear, WIDTH, WIDTH))

        @prepare
        def step(x, y):
            LOSSES[name](t.model(x), y).backward()
            t.optimizer.step()
            t.optimizer.zero_grad()

        x, y = batch()
        results = [outcome(step, x, labels) for labels in (y, y.index_fill(0, torch.tensor(2), 1000))]
        assert [result is None for result in results] == [True, False]
        return results, snapshot(t.state())

    assert_plays_like_eager(scenario, executor=executor)


def test_a_lookup_that_only_gives_a_gradient_is_checked():
    table = torch.ones(4, 3, requires_grad=True)
    gradient = compiled(lambda at: torch.autograd.grad(F.embedding(at, table).sum(), table))
    with pytest.raises(IndexError):
        gradient(torch.tensor([1, 4]))


def test_more_positions_than_the_table_has():
    table = torch.randn(16, 8)
    embed = compiled(lambda x: (x + F.embedding(torch.arange(x.size(1)), table)).sin().sum(), executor="inductor")
    with pytest.raises(IndexError):
        embed(torch.ones(64, 17, 8))


INDICES = {
    "positions": (lambda x: torch.arange(8), False),
    "counted positions": (lambda x: torch.arange(8).cumsum(0) // 4, True),
    "backwards": (lambda x: 7 - torch.arange(8) * 2, False),
    "wrapped": (lambda x: (torch.arange(8) + 3) % 8, False),
    "the best": (lambda x: x.topk(2).indices.flatten(), False),
    "the best of all": (lambda x: x.argmax()[None], True),
    "the row of the best": (lambda x: x.argmax()[None] // 8, False),
}


@pytest.mark.parametrize("name", INDICES)
def test_only_indices_that_could_be_out_of_range_are_checked(name):
    make, needs_a_check = INDICES[name]

    def accumulate(total, x):
        total += x[make(x)].sum()

    x = torch.eye(8)
    (plan,) = lowtide.explain(compiled(accumulate), x.new_zeros(()), x).plans
    assert any(isinstance(op.target, InRange) for op in plan.graph.ops) == needs_a_check
