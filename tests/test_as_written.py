"""lowtide needs no more than the code as written. It repeats what the user checkpoints, or leaves the code alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lowtide
from golden.optimizers import Remembering
from lowtide.capture import backend
from lowtide.graph.intrinsics import Replay
from lowtide.measure.meter import working_bytes
from lowtide.options import Options
from lowtide.report.summary import line_for
from tests.scenarios import assert_plays_like_eager
from tests.training import reasons

ROWS, WIDE = 512, 256


@torch.library.custom_op("as_written::jitter", mutates_args=())
def jitter(x: Tensor) -> Tensor:
    return torch.rand_like(x).add_(x)


@torch.library.custom_op("as_written::halve", mutates_args=["x"])
def halve(x: Tensor) -> None:
    x.mul_(0.5)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda _, gradient: gradient)


class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(noisy := jitter(x))
        return noisy.sin()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].cos().mul_(gradient)


def halved(x):
    scale = x.detach().cos()
    halve(scale)
    return x * scale


MIDDLES = {"custom op": jitter, "autograd function": lambda x: Jitter.apply(x), "op that writes": halved}


class Tower(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.layers = nn.ModuleList(nn.ModuleList([nn.Linear(4, WIDE), nn.Linear(WIDE, 4)]) for _ in range(8))

    def forward(self, x):
        for up, down in self.layers:
            x = x + checkpoint(self.layer, x, up, down, use_reentrant=False)
        return x.square().mean()

    def layer(self, x, up, down):
        return down(self.middle(up(x)))


@pytest.mark.parametrize(
    ("name", "executor"),
    [*((name, "aten") for name in MIDDLES), pytest.param("autograd function", "inductor", marks=pytest.mark.slow)],
)
def test_a_checkpoint_repeats_whatever_it_holds(name, executor):
    x, seen = torch.randn(ROWS, 4), []

    def scenario(prepare):
        model = prepare(Tower(MIDDLES[name]))
        model(x).backward()
        seen.append((working_bytes(lambda: model(x).backward()), model))
        return [weight.grad for weight in model.parameters()]

    assert_plays_like_eager(scenario, executor=executor, disable=["parts", "shard", "recompute"])
    (eager, _), (ours, model) = seen
    assert ours < 1.05 * eager < 8 * ROWS * WIDE * 4
    (plan,) = lowtide.explain(model, x).plans
    assert sum(isinstance(op.target, Replay) for op in plan.graph.ops) == 8


def halved_in_place(x, weight):
    """Traced, each call of the op copies the tensor that it writes."""
    wide = x.repeat(1, WIDE)
    halve(wide)
    return F.dropout(checkpoint(F.dropout, wide @ weight, use_reentrant=False)).square().sum()


def test_code_that_needs_less_than_its_plan_runs_as_written():
    x, seen = torch.randn(ROWS, 4), []

    def scenario(prepare):
        weight, loss_of = torch.randn(4 * WIDE, 2, requires_grad=True), prepare(halved_in_place)
        loss_of(x, weight).backward()
        seen.append((working_bytes(lambda: loss_of(x, weight).backward()), loss_of, weight))
        return weight.grad

    assert_plays_like_eager(scenario)
    (eager, *_), (ours, loss_of, weight) = seen
    assert ours <= 1.01 * eager
    for report in (lowtide.explain(), lowtide.explain(loss_of, x, weight)):
        assert "runs as written" in reasons(report, "passes")
        assert "runs as written" in line_for(report, Options())
        assert report.peak_after - report.held == pytest.approx(eager, rel=0.02)


def test_its_report_has_eagers_peak_at_a_size_that_was_not_planned():
    weight, loss_of = (
        torch.randn(4 * WIDE, 2, requires_grad=True),
        lowtide.apply_passes(halved_in_place, executor="aten"),
    )
    for rows in (ROWS, ROWS + 8, ROWS + 40):
        x = torch.randn(rows, 4)
        loss_of(x, weight).backward()
    report, eager = lowtide.explain(), working_bytes(lambda: halved_in_place(x, weight).backward())
    assert "runs as written" in reasons(report, "passes")
    assert report.peak_after - report.held == pytest.approx(eager, rel=0.02)


def test_a_whole_step_runs_as_written():
    x = torch.randn(ROWS, 4)

    def scenario(prepare):
        weight = nn.Parameter(torch.randn(4 * WIDE, 2) / 100)
        optimizer = torch.optim.SGD([weight], lr=1e-6)

        @prepare
        def step():
            halved_in_place(x, weight).backward()
            optimizer.step()
            optimizer.zero_grad()

        step(), step()
        return weight

    assert_plays_like_eager(scenario)
    assert "runs as written" in reasons(lowtide.explain(), "passes")


def test_a_checkpoint_in_a_graph_that_cannot_be_captured_keeps_its_draws(monkeypatch):
    def scenario(prepare):
        x = torch.ones(50, requires_grad=True)
        prepare(lambda x: checkpoint(F.dropout, x * 2, use_reentrant=False).sum())(x).backward()
        return x.grad

    monkeypatch.setattr(backend, "read_joint", None)
    monkeypatch.setattr(lowtide.errors, "_warned", set())
    with pytest.warns(lowtide.LowtideWarning, match="capture failed"):
        assert_plays_like_eager(scenario, strict=False)


def test_an_update_that_cannot_overwrite_its_old_state_frees_it_as_eager_does():
    def trained(prepare):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(WIDE, WIDE)) for _ in range(8)]
        optimizer = prepare(Remembering(weights))
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        for _ in range(3):
            optimizer.step()
        return working_bytes(optimizer.step), weights, optimizer

    eager, expected, _ = trained(lambda optimizer: optimizer)
    peak, weights, optimizer = trained(lambda optimizer: lowtide.apply_passes(optimizer, executor="aten", strict=True))
    assert peak <= eager
    torch.testing.assert_close(weights, expected)
    assert "runs as written" in reasons(lowtide.explain(optimizer), "passes")
