"""The default budget goes by the whole job: the optimizer's state, earlier gradients and the free memory."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.meter import MIB, working_bytes
from lowtide.patching import Need, install_patches
from lowtide.policy import changed_policy
from lowtide.runtime import program
from lowtide.runtime.job import Job, temporary_bytes
from lowtide.runtime.recording import recording
from tests.helpers import fired


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        partial(torch.optim.Adam, amsgrad=True),
        torch.optim.RMSprop,
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.SGD,
    ],
    ids=["AdamW", "amsgrad", "RMSprop", "momentum", "SGD"],
)
def test_state_is_foreseen(make):
    install_patches(Need.OPTIMIZERS)
    weights = [nn.Parameter(torch.ones(100, 100)) for _ in range(2)]
    optimizer = make(weights)
    foreseen = Job.of(weights)
    sum(weights).sum().backward()
    optimizer.step()
    assert foreseen.to_come == foreseen.state == pytest.approx(Job.of(weights).state, abs=16)
    assert Job.of(weights).to_come == 0


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(256, 256), nn.GELU())))

    def forward(self, x):
        return F.softplus(self.layers(x)).mean()


@pytest.mark.parametrize(("threshold", "plans"), [(0, [0, 1, 1, 1]), (1 << 40, [0, 0, 0, 0])])
def test_large_gradients_from_an_earlier_batch_are_planned_for_once(threshold, plans):
    model, x = lowtide.apply_passes(Deep(), executor="aten", strict=True), torch.randn(32, 256)
    with changed_policy(added_gradient_bytes=threshold), recording() as recorded:
        for _ in range(2):
            model.zero_grad()
            model(x).backward()
            model(x).backward()
    runners = [run.runner for run in recorded.runs]
    assert [list(dict.fromkeys(runners)).index(each) for each in runners] == plans


def test_the_default_takes_any_time_to_fit_the_device(monkeypatch):
    def report(free):
        monkeypatch.setattr(program, "free_bytes", lambda device: free)
        model = lowtide.apply_passes(Deep(), executor="aten", strict=True, disable=["parts", "shard"])
        with changed_policy(min_slowdown=1):
            return lowtide.explain(model, torch.randn(2048, 256))

    ample = report(1 << 40)
    free = ample.peak_after - ample.held - 2 * MIB
    tight = report(free)
    assert "recompute" in fired(tight) - fired(ample)
    assert tight.peak_after - tight.held <= free


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Deep().layers, nn.Linear(256, 2048)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return F.cross_entropy(logits, labels), logits


@pytest.mark.parametrize(
    ("rows", "accumulation", "fused"),
    [(2048, 1, True), (2048, 2, True), (16, 1, False)],
    ids=["dropped logits", "earlier gradients", "the update"],
)
def test_a_report_on_training_has_the_jobs_peak(rows, accumulation, fused):
    model = lowtide.apply_passes(Language(), executor="aten", strict=True, quiet=True)
    batch = torch.randn(rows, 256), torch.randint(2048, (rows,))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step():
        for _ in range(accumulation):
            model(*batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    held = 3 * sum(weight.nbytes for weight in model.parameters()) + sum(each.nbytes for each in batch)
    measured = held + working_bytes(step)
    assert lowtide.explain(model).peak_after == pytest.approx(measured, rel=0.03)


def test_an_unknown_optimizer_is_taken_to_have_temporaries():
    class Sign(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.1})

    install_patches(Need.OPTIMIZERS)
    weights = [nn.Parameter(torch.ones(100, 100))]
    assert temporary_bytes(Sign(weights), weights) >= weights[0].nbytes
    assert temporary_bytes(torch.optim.SGD(weights, momentum=0.9), weights) == 0
