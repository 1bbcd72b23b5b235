"""The matmul rewrites, on generated broadcasts and on each spelling."""

import random

import pytest
import torch
from torch import nn

import lowtide
from lowtide.graph.kinds import allocates
from tests.helpers import assert_same_as_eager, fired

SAMPLES, M, K, N = 24, 2, 17, 19


class Product(nn.Module):
    def __init__(self, function, *shape, frozen=False):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape).double(), requires_grad=not frozen)

    def forward(self, x):
        return self.function(x, self.weight).tanh()


def samples(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def check(model, x):
    """The rules that fired, once it is known that no tensor has a weight for every sample."""
    report = assert_same_as_eager(model, x, executor="aten", disable=["shard", "recompute"])
    largest = max(value.numel for op in report.plans[0].graph.ops if allocates(op) for value in op.values)
    assert largest < SAMPLES * K * N
    return fired(report)


@pytest.mark.parametrize("seed", range(10))
def test_generated_broadcasts(seed):
    chance = random.Random(seed)
    batch = [chance.randint(1, 2) for _ in range(chance.randint(1, 2))]
    at = chance.randint(0, len(batch))
    weights = [*(chance.choice([1, size]) for size in batch[:at]), 1, *batch[at:]][chance.randint(0, 1) :]
    batch.insert(at, SAMPLES)
    if chance.random() < 0.5:
        check(Product(torch.matmul, *weights, K, N), samples(*batch, M, K))
    else:
        check(Product(lambda x, w: w.mT @ x, *weights, K, N, frozen=seed % 3 == 0), samples(*batch, K, M))


def expanded(weight):
    return weight.expand(SAMPLES, -1, -1)


SPELLINGS = {
    "bmm": lambda x, w: torch.bmm(x, expanded(w)),
    "contiguous": lambda x, w: torch.bmm(x, expanded(w).contiguous()),
    "left": lambda x, w: torch.bmm(expanded(w.T), x.mT),
    "strided": lambda x, w: torch.bmm(x[:, :, ::2], expanded(w[::2])),
    "baddbmm": lambda x, w: torch.baddbmm(w[0], x, expanded(w), beta=0.5, alpha=-2),
    "bias_not_read": lambda x, w: torch.baddbmm(torch.full((N,), torch.nan, dtype=x.dtype), x, expanded(w), beta=0),
    "vectors": lambda x, w: torch.bmm(x[:, :1], expanded(w)),
    "shared_expansion": lambda x, w: (lambda e: torch.bmm(x, e) * torch.bmm(x.flip(1), e))(expanded(w)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_explicit_expansion(spelling):
    assert "fold_gradient" in check(Product(SPELLINGS[spelling], K, N), samples(SAMPLES, M, K))


def test_a_broadcast_multiply_and_a_sum():
    assert "contract" in check(Product(lambda x, w: (x[..., None] * w).sum(-2), K, N), samples(SAMPLES, 16, K))


def test_an_elementwise_product_is_not_a_matmul():
    model = Product(lambda x, w: (x * w).sum(-1), M, K)
    assert "contract" not in fired(assert_same_as_eager(model, samples(SAMPLES, M, K), executor="aten"))


def test_a_reused_weight_accumulates_in_place():
    def recur(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x

    assert "accumulate" in fired(assert_same_as_eager(Product(recur, 64, 64), samples(3, 64), executor="aten"))


def test_a_fold_that_would_raise_the_peak_is_left_out():
    """Folding a partial broadcast copies the samples, which here are far larger than the weights."""
    model, x = Product(torch.matmul, 3, 2, 2), samples(2, 3, 5000, 2)
    plain = lowtide.explain(lowtide.apply_passes(model, executor="aten", disable=lowtide.options.RULES), x)
    report = assert_same_as_eager(model, x, executor="aten", disable=["shard", "recompute", "reuse"])
    assert report.peak_after <= plain.peak_after
    assert any("raise the peak" in refusal.reason for refusal in report.refusals)
