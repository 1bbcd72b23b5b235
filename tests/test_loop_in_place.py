"""A loop's result takes the memory of an operand that dies in it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.graph.intrinsics import Loop
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager

TOKENS, WIDTH, VOCAB = 1000, 64, 500
OPTIONS = {"shard_size": 48, "budget": "min"}


class Model(nn.Module):
    def __init__(self, feature=lambda x: 2 * x):
        super().__init__()
        self.head, self.feature = nn.Linear(WIDTH, VOCAB, bias=False), feature

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.feature(x)), labels)


def batch():
    return torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randint(VOCAB, (TOKENS,))


def overwrites(report):
    loops = [op.target for op in report.plans[0].graph.ops if isinstance(op.target, Loop)]
    assert loops
    return any(result.over is not None for loop in loops for result in loop.results)


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_the_gradient_of_a_heads_input_takes_its_place(executor):
    assert overwrites(assert_same_as_eager(Model(), *batch(), executor=executor, **OPTIONS))


def test_it_saves_the_operands_bytes():
    model, (x, labels) = lowtide.apply_passes(Model(), executor="aten", strict=True, shard_size=16), batch()
    model(x, labels)
    assert x.nbytes < working_bytes(lambda: model(x, labels)) - model.head.weight.nbytes < 2 * x.nbytes


@pytest.mark.parametrize("feature", [lambda x: x, torch.tanh], ids=["the caller's", "read by backward"])
def test_an_operand_that_is_still_needed_stays(feature):
    options = OPTIONS | {"executor": "aten", "disable": ["recompute"]}
    assert not overwrites(assert_same_as_eager(Model(feature), *batch(), **options))


def test_a_saved_operand_serves_a_second_backward():
    model = lowtide.apply_passes(Model(), executor="aten", disable=["defer_scale", "recompute"], **OPTIONS)
    loss = model(*batch())
    first, second = (torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
