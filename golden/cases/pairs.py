"""Losses over all pairs, whose memory is quadratic in the batch."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case


class Contrastive(nn.Module):
    """A softmax over rows and one over columns, so no block of rows is independent."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, image, text):
        logits = self.log_scale.exp() * F.normalize(image) @ F.normalize(text).T
        labels = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


@case(at_most=1 / 5)
def contrastive(scale):
    return Workload(Contrastive(), tuple(torch.randn(2501 * scale, 32, requires_grad=True) for _ in range(2)))


class Prototypes(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(classes, width))

    def forward(self, x, target):
        distances = (x[:, None, :] - self.centres[None, :, :]).pow(2).sum(-1).sqrt()
        return F.cross_entropy(-distances, target)


@case(at_most=1 / 5)
def pairwise_distances(scale):
    x = torch.randn(501 * scale, 64, requires_grad=True)
    return Workload(Prototypes(200, 64), (x, torch.randint(200, (len(x),))))
