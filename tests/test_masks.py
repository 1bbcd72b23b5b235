"""Attention's mask is dropped where it is provably causal, and otherwise made for a run of queries at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.policy import changed_policy
from tests.batched import Decoder, text
from tests.helpers import assert_same_as_eager, fired
from tests.test_parts import EXECUTORS, peak_of

LOWEST = torch.finfo(torch.float32).min


def positions(n):
    return torch.arange(n)[:, None], torch.arange(n)


def packed(ids):
    """As transformers finds the sequences that were packed into one row."""
    sequence = (torch.diff(ids, prepend=ids[:1] - 1) != 1).cumsum(0)
    query, key = positions(len(ids))
    return (key <= query) & (sequence[query] == sequence[key])


def window(n, width):
    query, key = positions(n)
    return (key <= query) & (key > query - width)


CAUSAL = {
    "comparison": lambda n: torch.ge(*positions(n)),
    "tril": lambda n: torch.ones(n, n, dtype=torch.bool).tril(),
    "triu": lambda n: torch.full((n, n), -torch.inf).triu(1),
    "filled": lambda n: torch.zeros(1, 1, n, n).masked_fill(torch.lt(*positions(n)), LOWEST),
    "one packed sequence": lambda n: packed(torch.arange(n) + 3),
    "a window over everything": lambda n: window(n, n),
}
OTHER = {
    "one key ahead": lambda n: torch.ones(n, n, dtype=torch.bool).tril(1),
    "later keys": lambda n: torch.le(*positions(n)),
    "a finite penalty": lambda n: torch.full((n, n), -2.0).triu(1),
    "a window that misses one": lambda n: window(n, n - 1),
    "two packed sequences": lambda n: packed(torch.arange(n) % (n // 2)),
    "steps of two": lambda n: packed(torch.arange(n) * 2),
    "restarted positions": lambda n: packed(torch.cat([torch.arange(5), torch.arange(n - 5)])),
    "positions that overflow": lambda n: torch.ge(*(each.mul(9).to(torch.int8) for each in positions(n))),
    "the first key, for all queries": lambda n: positions(n)[1][None] < 1,
    "all keys, for each query": lambda n: positions(n)[0] >= 0,
    "a slope": lambda n: torch.where(torch.ge(*positions(n)), torch.sub(*positions(n)) / 8, -torch.inf),
}


class Attention(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask, self.mix = mask, nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.mix(x).chunk(3, -1)
        mask = self.mask(x.size(2))
        return F.scaled_dot_product_attention(q, k, v, mask.to(x.dtype) if mask.is_floating_point() else mask)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", [*CAUSAL, *OTHER])
def test_only_a_causal_mask_is_dropped(executor, name):
    report = assert_same_as_eager(Attention((CAUSAL | OTHER)[name]), torch.randn(2, 2, 40, 16), executor=executor)
    assert ("causal" in fired(report)) == (name in CAUSAL)


@pytest.mark.parametrize(
    ("mask", "is_causal"), [(CAUSAL["one packed sequence"], True), (lambda n: window(n, 50), False)]
)
def test_the_proof_holds_for_every_length(mask, is_causal):
    eager = Attention(mask)
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", strict=True)
    for length in (40, 30, 70):
        x = torch.randn(2, 2, length, 16)
        torch.testing.assert_close(model(x), eager(x))
    assert ("causal" in fired(lowtide.explain(model, x))) == is_causal


@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_padding_mask_is_dropped_until_it_hides_something(executor, budget):
    eager, (tokens, labels) = Decoder(1), text(3)
    model = lowtide.apply_passes(copy.deepcopy(eager), executor=executor, budget=budget, strict=True, disable=["parts"])
    full = torch.ones(3, 64, dtype=torch.bool)
    holed = full.clone()
    holed[1, 20] = False
    losses = []
    for present, is_dropped in ((full, True), (holed, False), (full, False)):
        assert ("causal" in fired(lowtide.explain(model, tokens, labels, present))) == is_dropped
        losses.append([each(tokens, labels, present) for each in (model, eager)])
    for found, expected in losses:
        torch.testing.assert_close(found, expected)
        gradients = torch.autograd.grad(found, list(model.parameters()))
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, list(eager.parameters())))


def padded(length):
    """On the left, so that the first queries see no key at all."""
    tokens = text(1, length)[0]
    return tokens, tokens.roll(1, 1), torch.arange(length)[None] >= 9


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("depth", [2, 6])
def test_a_padded_mask_is_made_in_runs(executor, depth):
    with changed_policy(min_slowdown=3):  # each layer makes the mask again, in forward and in backward
        report = assert_same_as_eager(Decoder(depth), *padded(1000), budget="min", executor=executor)
    assert "mask_runs" in fired(report)


def test_memory_is_linear_in_the_length():
    peaks = []
    for length in (1024, 4096):
        torch.compiler.reset()
        peaks.append(peak_of(lowtide.apply_passes(Decoder(), budget="min", executor="aten"), *padded(length)))
    assert peaks[1] <= 4.2 * peaks[0]  # each length has its own plan, and a square would give 16
    assert peaks[1] < 4096**2  # less than the mask as booleans
