"""A graph that serves each layer of a stack, because something between the layers ends the graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes
from lowtide.options import RULES

pytestmark = pytest.mark.filterwarnings("ignore:lowtide. graph break")
LAYERS, LENGTH = 8, 256


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 24)

    def forward(self, hidden, mask):
        return hidden + F.scaled_dot_product_attention(*self.mix(hidden)[:, None].chunk(3, -1), mask)[:, 0]


class Stack(nn.Module):
    def __init__(self, between=lambda mask: None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.between = nn.ModuleList(Attention() for _ in range(LAYERS)), torch.compiler.disable(between)

    def forward(self, hidden, mask):
        for layer in self.layers[:LAYERS]:
            self.between(mask)
            hidden = layer(hidden, mask)
        return hidden.square().mean()


def gradients(model):
    hidden = torch.linspace(-1, 1, 4 * LENGTH * 8).view(4, LENGTH, 8).sin().requires_grad_()
    mask = torch.ones(4, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
    loss = model(hidden, mask)
    mask.fill_(True)
    return torch.autograd.grad(loss, [hidden, *model.layers[:LAYERS].parameters()])


def compiled(model):
    return lowtide.apply_passes(model, executor="aten", budget="min", strict=True)


def test_the_layers_are_recomputed_and_share_one_copy_of_their_mask():
    model = Stack()
    model.layers.append(torch.jit.script(nn.Linear(2, 2)))
    model.table = nn.Parameter(torch.eye(3).to_sparse())
    torch.testing.assert_close(gradients(compiled(model)), gradients(Stack()))
    assert working_bytes(lambda: gradients(model)) < working_bytes(lambda: gradients(Stack())) / 3


def test_a_mask_that_changes_between_layers_is_copied_again():
    def shift(mask):
        mask.data.copy_(mask.roll(1, -1) | torch.eye(LENGTH, dtype=torch.bool))

    torch.testing.assert_close(gradients(compiled(Stack(shift))), gradients(Stack(shift)))


def test_layers_that_no_rule_changes_are_reported():
    model = lowtide.apply_passes(Stack(), executor="aten", disable=list(RULES), strict=True)
    hidden, mask = torch.ones(1, 4, 8, requires_grad=True), torch.ones(1, 1, 4, 4, dtype=torch.bool)
    report = lowtide.explain(model, hidden, mask)
    assert (report.rewrites, report.peak_after) == ([], report.peak_before)
    assert len(report.plans) >= LAYERS
