"""Gradients and outputs share memory with nothing that eager's do not, although Inductor's passes fold copies away."""

import itertools

import pytest
import torch
from torch import nn

from lowtide import LowtideError
from lowtide.proposals import Proposal
from lowtide.search import beam as search
from lowtide.search.pipeline import Stage
from tests.scenarios import assert_plays_like_eager
from tests.training import compiled


def sharing(tensors):
    """Which pairs lie in one storage, and which tensors have elements in one place."""
    pairs = itertools.combinations(tensors.items(), 2)
    shared = [(a, b) for (a, x), (b, y) in pairs if x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()]
    return str(shared), str([name for name, tensor in tensors.items() if 0 in tensor.stride()])


class Sums(nn.Module):
    """Each weight's gradient is a tensor that exists already, or a constant."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterDict({name: torch.randn(4, 4) for name in "abcdefgh"})

    def forward(self, x):
        w = self.weights
        hidden = x.exp()
        added = (x @ (w["a"] + w["b"] + w["c"].T)).tanh().sum()
        loss = added + (w["d"] * x).sum() + (w["e"] * hidden).sum() + w["f"].sum() + w["g"].sum() + (w["h"] * 1).sum()
        return loss, hidden


@pytest.mark.parametrize("executor", ["aten", "inductor"])
@pytest.mark.parametrize("whole_step", [False, True])
def test_gradients_are_tensors_of_their_own(whole_step, executor):
    def scenario(prepare):
        model, x = Sums(), torch.randn(4, 4)

        def step():
            loss, hidden = model(x)
            loss.backward()
            return hidden

        hidden = prepare(step)() if whole_step else prepare(model) and step()
        gradients = {name: weight.grad for name, weight in model.weights.items()}
        shared = sharing({"x": x, "hidden": hidden, **gradients})
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return shared, gradients, x, hidden

    assert_plays_like_eager(scenario, executor=executor)


def test_a_gradient_is_not_the_tangent_that_was_passed_in():
    def scenario(prepare):
        weight, tangent = torch.randn(4, requires_grad=True), torch.randn(4)
        prepare(lambda: (weight * 1).backward(tangent))()
        (inner,) = torch.autograd.grad(prepare(lambda: weight * 1.0)(), weight, tangent)
        return sharing({"gradient": weight.grad, "inner": inner, "tangent": tangent})

    assert_plays_like_eager(scenario, executor="inductor")


@pytest.mark.parametrize("requires_grad", [False, True])
def test_outputs_that_only_look_alike_stay_apart(requires_grad):
    def function(x):
        y = x.sin()
        return y.clone(), y.clone(), y * 1, y + 0, x * 1, x / 1, x.to(torch.float32, copy=True), x.cos(), x.cos()

    def scenario(prepare):
        x, run = torch.randn(4, 4, requires_grad=requires_grad), prepare(function)
        return sharing(dict(enumerate([x, *run(x), *run(x)])))

    assert_plays_like_eager(scenario, executor="inductor")


def test_a_constant_output_is_new_at_each_call():
    def scenario(prepare):
        run, x = prepare(lambda x: (x + 1, torch.tensor([1.0, 2.0]), torch.zeros(3), torch.zeros(3))), torch.ones(2)
        for constant in run(x):
            constant.add_(5)
        return run(x), sharing(dict(enumerate([*run(x), *run(x)])))

    assert_plays_like_eager(scenario, executor="inductor")


def test_the_verifier_stops_a_pass_that_merges_outputs(monkeypatch):
    def merging(candidate, context):
        yield Proposal(candidate.graph.but(outputs=candidate.graph.outputs[:1] * 2), [])

    monkeypatch.setattr(search, "EARLY", (Stage("contract", merging),))
    with pytest.raises(LowtideError, match="shares memory with another"):
        compiled(lambda x: (x.sin(), x.sin()))(torch.ones(3))
