"""Recomputation: the same draws, buffers updated once, and the user's own checkpoints."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.errors import BudgetError
from lowtide.graph.intrinsics import Replay
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired

ONLY = {"disable": ["shard", "stream"]}


class Stack(nn.Module):
    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.call = call
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(8, 64, bias=False), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 8)
            )
            for _ in range(5)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + self.call(layer, x)
        return x.square().mean() * torch.rand(())


@pytest.fixture
def x():
    return torch.randn(600, 8, dtype=torch.float64)


def lowest_peak(model, x, **options):
    with pytest.raises(BudgetError) as error:
        lowtide.apply_passes(model, budget=1024, **options)(x)
    del model.forward
    return error.value.lowest


def test_whole_layers_run_again_with_the_same_draws_and_one_update_of_their_statistics(x):
    model, options = Stack().double(), {"executor": "aten", **ONLY}
    report = assert_same_as_eager(model, x, budget=lowest_peak(model, x, **options), **options)
    assert "recompute" in fired(report)
    assert any(isinstance(op.target, Replay) for op in report.plans[0].graph.ops)
    assert report.peak_after < report.peak_before / 2


def test_the_generator_ends_where_eagers_does(x):
    model, options, states = Stack().double(), {"executor": "aten", **ONLY}, []
    for budget in (None, lowest_peak(model, x, **options)):
        torch.manual_seed(3)
        (lowtide.apply_passes(model, budget=budget, **options) if budget else model)(x).backward()
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 8)) for _ in range(5)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.square().mean()


@pytest.mark.parametrize(("executor", "reentrant"), [("aten", False), ("aten", True), ("inductor", False)])
def test_the_users_checkpoints_are_kept(x, executor, reentrant):
    model, x = Checkpointed(reentrant).double(), x.requires_grad_()
    options = {"executor": executor, "disable": ["shard", "stream", "recompute"]}
    assert_same_as_eager(model, x, **options)
    eager = working_bytes(lambda: model(x).backward())
    lowtide.apply_passes(model, **options)(x).backward()
    assert working_bytes(lambda: model(x).backward()) < 1.2 * eager


def test_a_function_that_runs_its_own_backward(x):
    model = Checkpointed(reentrant=False).double()

    def gradients(x):
        return torch.autograd.grad(model(x), list(model.parameters()))

    compiled, results = lowtide.apply_passes(gradients, executor="aten", strict=True, **ONLY), []
    for function in (compiled, gradients):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)
    assert working_bytes(lambda: compiled(x)) < 1.2 * working_bytes(lambda: gradients(x))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_whole_step_repeats_matmuls_before_it_updates_their_weights(x, checkpointed):
    def trained(prepare):
        torch.manual_seed(1)
        model = (Checkpointed(reentrant=False) if checkpointed else Stack()).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @prepare
        def step(x):
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()

        step(x), step(x)
        return step, model.state_dict()

    options = {"disable": ["shard", "recompute"]} if checkpointed else {"budget": "min", **ONLY}
    step, state = trained(lowtide.apply_passes(executor="aten", strict=True, **options))
    torch.testing.assert_close(state, trained(lambda step: step)[1])
    without_repeats = 3 * 10 - 1  # each of ten layers has a forward and two gradients, but x needs none
    assert sum(op.name in ("addmm", "mm") for op in lowtide.explain(step, x).plans[0].graph.ops) > without_repeats
