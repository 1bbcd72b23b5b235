"""Errors do not build up over a long run."""

import math

import torch

import lowtide
from lowtide.demo.gpt import SmallGPT
from tests.training import compilations

STEPS = 200


def train(prepare=lambda step: step, dtype=torch.float32):
    torch.manual_seed(0)
    model = SmallGPT(vocabulary=64, length=16, width=32, depth=1).to(dtype).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 10, math.cos(t / STEPS)))
    batches = (torch.randint(64, (STEPS, 8, 1)) + torch.randint(1, 4, (STEPS, 8, 1)) * torch.arange(16)) % 64

    def step(tokens):
        loss = model(tokens, tokens)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    losses = torch.tensor(list(map(prepare(step), batches)), dtype=torch.float64)
    return losses, torch.nn.utils.parameters_to_vector(model.parameters()).detach().double()


def test_a_gpt_stays_as_close_to_eager_as_eager_to_float64():
    before = compilations()
    eager, ours = train(), train(lambda step: lowtide.apply_passes(step, executor="aten", strict=True))
    exact = train(dtype=torch.float64)
    assert compilations() - before == 1
    assert ours[0][-1] < ours[0][0] / 2
    for got, wanted, reference in zip(ours, eager, exact, strict=True):
        assert (got - wanted).norm() <= 2 * (wanted - reference).norm()
