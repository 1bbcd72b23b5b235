"""Checks of several training steps against eager."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import lowtide
from lowtide.measure.compare import assert_same
from lowtide.measure.reference import in_float64, recorded_draws
from lowtide.measure.results import snapshot

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Net(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x, y):
        return F.cross_entropy(self.down(self.up(x).tanh()), y)


class Deep(nn.Module):
    LAYER_BYTES = 4 * 256 * 256

    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(depth))

    def forward(self, x, y):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return F.cross_entropy(x, y)


@dataclass
class Trainer:
    """`step(trainer, x, y)` is the code under test. Whatever it keeps in `log` is compared too."""

    model: nn.Module
    optimizer: Any
    scheduler: Any = None
    log: dict = field(default_factory=dict)

    def state(self):
        weights = dict(self.model.named_parameters())
        return {
            "weights": weights,
            "gradients": {name: weight.grad for name, weight in weights.items()},
            "state": self.optimizer.state_dict()["state"],
            "rates": [repr(group["lr"]) for group in self.optimizer.param_groups],
            "log": self.log,
        }


def trainer(optimizer=SGD, scheduler=None, model=Net, dtype=torch.float32):
    torch.manual_seed(0)
    net = model().to(dtype)
    made = optimizer(net.parameters())
    return Trainer(net, made, scheduler and scheduler(made))


def batch(index=0, rows=6, width=32, dtype=torch.float32):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(rows, width, generator=generator).to(dtype), torch.randint(width, (rows,), generator=generator)


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def usual_step(t, x, y):
    loss = t.model(x, y)
    loss.backward()
    t.optimizer.step()
    if t.scheduler:
        t.scheduler.step()
    t.optimizer.zero_grad()
    return loss


def compiled(target, **options):
    return lowtide.apply_passes(target, **{"executor": "aten", "strict": True, **options})


def compilations():
    return counters["stats"]["unique_graphs"]


def assert_trains_like_eager(step=usual_step, *, only_optimizer=False, steps=4, width=32, options=None, **parts):
    """Compare what `steps` steps return and leave behind. Returns the number of compilations and the report."""

    def train(t, run, dtype=torch.float32):
        returned = [snapshot({"result": run(t, *batch(index, width=width, dtype=dtype))}) for index in range(steps)]
        # One number says little about eager's own error, so the steps' losses are judged together.
        if all(torch.is_tensor(loss := each.get("result")) and loss.ndim == 0 for each in returned):
            returned = torch.stack([each["result"] for each in returned])
        return snapshot({"returned": returned, **t.state()})

    eager_trainer = trainer(**parts)
    with recorded_draws() as draws:
        eager = train(eager_trainer, step)
    wide_trainer = trainer(dtype=torch.float64, **parts)
    with in_float64(draws):
        reference = train(wide_trainer, step, torch.float64)
    t, before = trainer(**parts), compilations()
    target = compiled(t.optimizer if only_optimizer else step, **options or {})
    assert_same(train(t, step if only_optimizer else target), eager, reference)
    count = compilations() - before
    if only_optimizer:
        t.model(*batch(width=width)).backward()
        return count, lowtide.explain(target)
    return count, lowtide.explain(target, t, *batch(width=width))


def fired(report):
    return {rewrite.rule for rewrite in report.rewrites}


def reasons(report, rule):
    return " ".join(refusal.reason for refusal in report.refusals if refusal.rule == rule)
