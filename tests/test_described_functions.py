"""An `autograd.Function` that Dynamo cannot see into is recomputed and split once it is described."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture import described
from tests.helpers import assert_same_as_eager, fired


class Squashed(torch.autograd.Function):
    """NumPy stands for a kernel that needs real memory."""

    @staticmethod
    def forward(ctx, x, cap, weight):
        y = torch.from_numpy(np.tanh(x.detach().numpy() / cap))
        ctx.save_for_backward(y, weight)
        ctx.cap = cap
        return y * weight, None, x.detach().argmax(-1)

    @staticmethod
    def backward(ctx, gradient, *_):
        y, weight = ctx.saved_tensors
        return gradient * weight * (1 - y * y) / ctx.cap, None, (gradient * y).sum_to_size(weight.shape)


class Head(nn.Module):
    def __init__(self, weight_shape):
        super().__init__()
        self.linear, self.weight = nn.Linear(8, 512), nn.Parameter(torch.randn(weight_shape))

    def forward(self, hidden, target):
        logits, nothing, best = Squashed.apply(self.linear(hidden), 3.0, self.weight)
        assert nothing is None
        return F.cross_entropy(logits.flatten(0, 1), target), best


def results(x, cap, weight):
    return torch.empty_like(x), None, x.new_empty(x.shape[:-1], dtype=torch.long)


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    yield
    described.described.pop(Squashed, None)


@pytest.mark.parametrize("weight_shape", [(512,), (1, 1, 512)])
def test_it_is_split_along_its_rows(weight_shape):
    lowtide.describe_op(Squashed, pure=True, split="..._, _, ..._ -> ..._, ..., ...", results=results)
    batch = torch.randn(4, 32, 8), torch.randint(512, (128,))
    report = assert_same_as_eager(Head(weight_shape), *batch, executor="aten", shard_size=24)
    (plan,) = report.plans
    inside = [inner.name for op in plan.graph.ops for inner in getattr(getattr(op.target, "body", None), "ops", ())]
    assert "shard" in fired(report)
    assert any("Squashed" in name and name.endswith("backward") for name in inside)


def test_without_a_description_it_ends_the_graph():
    model = lowtide.apply_passes(Head((512,)), executor="aten")
    report = lowtide.explain(model, torch.randn(4, 32, 8), torch.randint(512, (128,)))
    assert any("graph break" in refusal.reason for refusal in report.refusals)


def test_one_tensor_as_two_arguments_and_a_second_derivative():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b.sin()

        @staticmethod
        def backward(ctx, gradient):
            a, b = ctx.saved_tensors
            return gradient * b.sin(), gradient * a * b.cos()

    def derivatives(function):
        x = torch.linspace(-1, 1, 7, requires_grad=True)
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(function(x), x), first, torch.autograd.grad(first.square().sum(), x)

    def loss(x):
        return Product.apply(x, x).sum()

    lowtide.describe_op(Product, pure=True, split="..., ... -> ...")
    torch.testing.assert_close(derivatives(lowtide.apply_passes(loss, executor="aten", strict=True)), derivatives(loss))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"split": "n_ -> _"}, "a result lacks 'n'"),
        ({"split": "n, n, n, n, n -> n"}, "more terms"),
        ({"linear": "x"}, "for a custom op"),
    ],
)
def test_a_bad_description_is_refused(keywords, message):
    with pytest.raises(ValueError, match=f"cannot describe Squashed: .*{message}"):
        lowtide.describe_op(Squashed, pure=True, **keywords)
