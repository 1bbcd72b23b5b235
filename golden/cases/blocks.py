"""Peaks that are inside the network and not at its loss."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case


class WideBlock(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x, target):
        return F.mse_loss(x + self.down(F.gelu(self.up(self.norm(x)))), target)


@case(at_most=1 / 5)
def wide_mlp(scale):
    x = torch.randn(2, 2501 * scale, 32, requires_grad=True)
    return Workload(WideBlock(32, 1536), (x, torch.randn_like(x)))


@case()
def too_small_to_gain(scale):
    """There is nothing to trade time for, so its step time is lowtide's overhead."""
    x = torch.randn(16 * scale, 32)
    return Workload(WideBlock(32, 64), (x, torch.randn_like(x)))
