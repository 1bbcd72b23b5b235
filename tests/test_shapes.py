"""Batch and sequence lengths that change from step to step."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture import backend
from lowtide.execute import kernels
from lowtide.measure.meter import working_bytes

VOCAB, WIDTH = 2000, 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        logits = self.head(self.embedding(tokens))
        return F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), tokens[:, 1:].reshape(-1)), logits


def step(model, tokens):
    model.zero_grad()
    loss, logits = model(tokens)
    loss.backward()
    return loss.detach(), logits, [weight.grad for weight in model.parameters()]


@pytest.fixture
def captures(monkeypatch):
    graphs, compile_graph = [], backend._compile
    monkeypatch.setattr(backend, "_compile", lambda *args: graphs.append(None) or compile_graph(*args))
    return graphs


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_fifty_shapes_compile_at_most_three_times_and_keep_the_saving(executor, captures):
    eager = Model()
    model = lowtide.apply_passes(copy.deepcopy(eager), executor=executor, strict=True)
    shapes = random.Random(0).sample([(batch, length) for batch in range(2, 9) for length in range(60, 130)], 50)
    for index, shape in enumerate(shapes):
        tokens = torch.randint(VOCAB, shape)
        torch.testing.assert_close(step(model, tokens), step(eager, tokens))
        if index == 9:
            segments = kernels.counts["compiled"]
    assert len(captures) <= 3
    assert kernels.counts["compiled"] - segments <= 3  # a last shard of one row has code of its own
    tokens = torch.randint(VOCAB, (8, 128))
    assert working_bytes(lambda: step(model, tokens)) < working_bytes(lambda: step(eager, tokens)) / 5


def test_a_last_shard_of_any_size(captures):
    eager = Model()
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", shard_size=8, strict=True)
    for length in range(3, 20):
        tokens = torch.randint(VOCAB, (3, length))
        torch.testing.assert_close(step(model, tokens), step(eager, tokens))
    assert len(captures) == 2


def test_a_plan_made_for_tiny_shapes_is_not_kept_for_large_ones():
    model = lowtide.apply_passes(Model(), executor="aten", strict=True)
    for shape in [(2, 3), (3, 4), (8, 200)]:
        step(model, tokens := torch.randint(VOCAB, shape))
    assert working_bytes(lambda: step(model, tokens)) < 4 * tokens.numel() * VOCAB / 2


def test_a_byte_budget_holds_as_shapes_grow():
    model = lowtide.apply_passes(Model(), executor="aten", budget="3MiB", strict=True)
    for length in (5, 9, 40, 300):
        step(model, tokens := torch.randint(VOCAB, (4, length)))
        assert working_bytes(lambda: step(model, tokens)) < 3 << 20


def test_folded_matmuls_follow_the_batch():
    weight = torch.randn(2, 16, 16, requires_grad=True)

    def loss(x):
        return (x @ weight).tanh().sum() / x.shape[0]

    compiled = torch.compile(loss, backend="lowtide", dynamic=True, options={"executor": "aten", "strict": True})
    for batch in (16, 5, 2, 1, 33):
        x = torch.randn(batch, 2, 3, 16)
        torch.testing.assert_close(*(torch.autograd.grad(function(x), weight) for function in (compiled, loss)))
