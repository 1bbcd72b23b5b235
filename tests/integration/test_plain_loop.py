"""A hand-written loop with autocast, GradScaler, tied weights, accumulation, clipping and a schedule."""

from functools import partial

import pytest
import torch

from tests.integration.common import TiedModel, assert_trains_like_eager, batches, unchanged, with_aten


class Loop:
    def __init__(self, model, dtype, scale=2.0**10):
        self.model, self.dtype = model, dtype
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2, backoff_factor=2.0**-10)

    def step(self, first, second):
        for batch in (first, second):
            with torch.autocast("cpu", self.dtype):
                loss, _ = self.model(*batch)
            self.scaler.scale(loss / 2).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss.detach()


def on_model(loop, prepare):
    prepare(loop.model)
    return loop.step


def on_model_and_optimizer(loop, prepare):
    prepare(loop.optimizer)
    return on_model(loop, prepare)


def on_step(loop, prepare):
    return prepare(loop.step)


@pytest.mark.parametrize(
    ("apply", "dtype"),
    [(on_model, torch.float16), (on_model_and_optimizer, torch.bfloat16), (on_step, torch.bfloat16)],
    ids=["model-float16", "model-and-optimizer-bfloat16", "step-bfloat16"],
)
def test_matches_eager(apply, dtype):
    def train(model, prepare):
        loop = Loop(model, dtype)
        step = apply(loop, prepare)
        losses = torch.stack([step(*batches(2, seed=seed)) for seed in range(4)])
        assert model.embedding.weight is model.head.weight
        state = {"scale": loop.scaler.get_scale(), "rate": loop.schedule.get_last_lr(), **model.state_dict()}
        return {"losses": losses, **state}, partial(step, *batches(2))

    assert assert_trains_like_eager(partial(TiedModel, dropout=0.1), train).share < 1 / 2


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("apply", [on_model, on_step])
def test_an_overflow_skips_the_same_steps(apply):
    def history(prepare):
        torch.manual_seed(0)
        loop = Loop(TiedModel(), torch.float16, scale=2.0**32)
        step, lines = apply(loop, prepare), []
        for seed in range(4):
            before = loop.model.head.weight.clone()
            step(*batches(2, seed=seed))
            lines.append((loop.scaler.get_scale(), torch.equal(before, loop.model.head.weight)))
        return lines

    expected = history(unchanged)
    assert {skipped for _, skipped in expected} == {True, False}
    assert history(with_aten) == expected
