"""Backward casts a weight again instead of saving autocast's copy, and still sees the weight that forward saw."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.compat.borrowing import address_of
from lowtide.measure.meter import working_bytes
from tests.test_parts import EXECUTORS

WIDTH, DEPTH = 256, 6


class Mixed(nn.Module):
    """Its weights are frozen, and far outweigh its activations."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)).requires_grad_(False)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            for layer in self.layers:
                x = x + layer(x).tanh()
            return x.square().mean()


def budget_for(model):
    """It has no room for the casts."""
    return int(1.4 * sum(weight.nbytes for weight in model.parameters()))


def lean(model, executor="aten", disable=()):
    budget = budget_for(model)
    disable = ["parts", "shard", *disable]  # in a loop, backward could run inside forward, and need nothing saved
    return lowtide.apply_passes(copy.deepcopy(model), budget=budget, executor=executor, strict=True, disable=disable)


@pytest.fixture
def x():
    return torch.randn(8, WIDTH, requires_grad=True)


def gradient(loss, x, **options):
    return torch.autograd.grad(loss, x, **options)[0]


def assert_close(actual, expected):
    assert (actual - expected).norm() < 0.02 * expected.norm()


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "in place": lambda model: [weight.neg_() for weight in model.parameters()],
    "through data": lambda model: [weight.data.neg_() for weight in model.parameters()],
    "through NumPy": lambda model: [weight.numpy().fill(1) for weight in model.parameters()],
    "rebound": lambda model: [setattr(weight, "data", -weight) for weight in model.parameters()],
    "a fused optimizer": fused_step,
    "compiled": lowtide.apply_passes(
        lambda model: [each.mul_(-2).add_(1) for each in model.parameters()], executor="aten"
    ),
}


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_weight_may_change_before_backward(x, executor):
    eager = Mixed()
    expected = gradient(eager(x), x)
    for name, change in CHANGES.items():
        model = lean(eager, executor)
        loss = model(x)
        change(model)
        assert not torch.equal(model.layers[1].weight, eager.layers[1].weight), name
        assert_close(gradient(loss, x), expected)


def test_a_weight_may_change_between_two_backwards(x):
    model = lean(Mixed())
    first, second = model(x), model(x)
    expected = gradient(first, x, retain_graph=True)
    CHANGES["through data"](model)
    assert torch.equal(gradient(first, x), expected)
    assert_close(gradient(second, x), expected)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_no_cast_is_saved_and_no_weight_is_copied(x, executor):
    model = lean(Mixed(), executor)
    addresses = list(map(address_of, model.parameters()))

    def step():
        loss = model(x) + model(-x)
        with torch.no_grad():
            model(x)
        gradient(loss, x)

    step()
    casts = DEPTH * WIDTH * WIDTH * 2
    narrow = x.detach().bfloat16(), model.layers[0].weight.bfloat16()
    scratch = working_bytes(lambda: F.linear(*narrow))  # a 16-bit matmul's, which depends on the CPU
    assert working_bytes(step) - scratch < casts  # which each of the two calls would save
    assert list(map(address_of, model.parameters())) == addresses


@pytest.mark.parametrize("obstacle", ["disabled", "viewed by NumPy"])
def test_otherwise_the_casts_are_saved(x, obstacle):
    model = lean(Mixed(), disable=["lend_weights"] if obstacle == "disabled" else [])
    for weight in model.parameters() if obstacle != "disabled" else ():
        weight.numpy()
    with pytest.raises(lowtide.BudgetError):
        model(x)


def test_a_weight_that_numpy_comes_to_view_is_copied(x):
    eager = Mixed()
    model = lean(eager)
    gradient(model(x), x)
    array = model.layers[1].weight.numpy()
    loss = model(x)
    array.fill(1)
    assert_close(gradient(loss, x), gradient(eager(x), x))
    assert model.layers[1].weight.eq(1).all()


@pytest.mark.parametrize("fails", [False, True])
def test_a_hook_may_change_the_weights_that_another_call_has_on_loan(x, fails):
    eager, other = Mixed(), x.detach().flip(0).requires_grad_()
    model = lean(eager)

    def hook(_):
        CHANGES["through data"](model)
        if fails:
            raise KeyError

    x.register_hook(hook)
    first, second = model(x), model(other)
    with pytest.raises(KeyError) if fails else nullcontext():
        first.backward()
    assert_close(gradient(second, other), gradient(eager(other), other))


def test_weights_from_inference_mode(x):
    eager = Mixed()
    with torch.inference_mode():
        model = copy.deepcopy(eager)
    model = lowtide.apply_passes(
        model, budget=budget_for(model), executor="aten", strict=True, disable=["parts", "shard"]
    )
    assert_close(gradient(model(x), x), gradient(eager(x), x))


def test_after_a_loan_the_storage_is_an_ordinary_one(x):
    model = lean(Mixed())
    gradient(model(x), x)
    for weight in model.parameters():
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(weight.nbytes)
        assert weight.fill_(1).eq(1).all()
