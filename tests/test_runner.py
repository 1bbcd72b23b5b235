"""The graphs that are derived from a plan, and are what runs, go through the verifier too."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import lowtide
from lowtide import LowtideError, LowtideWarning, errors
from lowtide.graph.validate import InvalidGraphError
from lowtide.passes.backward.reserve import Reserve
from lowtide.runtime import runner
from tests.helpers import assert_same_as_eager


class TwoOutputs(nn.Linear):
    def __init__(self):
        super().__init__(256, 256)

    def forward(self, x):
        hidden = super().forward(x).tanh()
        return hidden.square().sum(), hidden


def backwards(graph):
    return graph.but(ops=graph.ops[::-1])


def spoil_once(monkeypatch, half):
    halves_of = runner.halves_of

    def spoiled(*args, **kwargs):
        monkeypatch.setattr(runner, "halves_of", halves_of)
        halves = halves_of(*args, **kwargs)
        return replace(halves, **{half: backwards(getattr(halves, half))})

    monkeypatch.setattr(runner, "halves_of", spoiled)


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_an_invalid_half_leaves_the_graph_unrewritten(half, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    spoil_once(monkeypatch, half)
    with pytest.warns(LowtideWarning, match="before it is defined"):
        report = assert_same_as_eager(TwoOutputs(), torch.randn(4, 256), executor="aten", strict=False)
    assert not report.rewrites
    assert "dividing the plan failed" in report.refusals[0].reason
    spoil_once(monkeypatch, half)
    with pytest.raises(LowtideError, match="before it is defined"):
        assert_same_as_eager(TwoOutputs(), torch.randn(4, 256), executor="aten")


@pytest.mark.parametrize(("owner", "name", "output"), [(runner, "adding_into", 0), (Reserve, "backward", 1)])
def test_an_invalid_later_backward_does_not_run(owner, name, output, monkeypatch):
    model = lowtide.apply_passes(TwoOutputs(), executor="aten", strict=True)
    model.weight.grad = torch.zeros_like(model.weight)
    build = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: backwards(build(*args)))
    with pytest.raises(InvalidGraphError, match="before it is defined"):
        model(torch.randn(4, 256))[output].sum().backward()
    assert not model.weight.grad.any()
