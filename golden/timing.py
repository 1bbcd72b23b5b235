"""Steps whose time goes to something other than matmuls, for holding the cost model to the clock."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Case, Workload


class Formula(nn.Module):
    def __init__(self, formula, *shapes):
        super().__init__()
        self.formula, self.weights = formula, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.formula(x, *self.weights.parameters())


def reductions(scale):
    def moments(x, gain):
        x = x * gain
        for dim in (0, 1, 0, 1):
            centred = x - x.mean(dim, keepdim=True)
            x = centred / (centred.square().mean(dim, keepdim=True) + 1).sqrt()
        return x.abs().sum(0).mean() + x.square().sum(1).mean()

    return Workload(Formula(moments, (1500,)), (torch.randn(3000 * scale, 1500, requires_grad=True),))


def broadcasts(scale):
    def nearest(x, centres):
        return (x[:, None] - centres).abs().sum(-1).neg().logsumexp(-1).mean()

    return Workload(Formula(nearest, (500, 64)), (torch.randn(2000 * scale, 64, requires_grad=True),))


def transcendentals(scale):
    def waves(x, frequency, phase):
        x = torch.sin(x * frequency + phase)
        return (F.softplus(x).log() * x.tanh() + torch.erf(x) * x.sigmoid().exp()).mean()

    return Workload(Formula(waves, (1500,), (1500,)), (torch.randn(3000 * scale, 1500, requires_grad=True),))


def mixture(scale):
    """A broadcast under an exponential, which a generated kernel stores."""

    def likelihood(x, means, widths):
        return (-((x[:, None] - means) * widths).square()).exp().mean(-1).sum(-1).log().mean()

    return Workload(Formula(likelihood, (200, 48), (200, 48)), (torch.randn(2000 * scale, 48, requires_grad=True),))


TIMING = {each.__name__: Case(each.__name__, each) for each in (reductions, broadcasts, transcendentals, mixture)}
