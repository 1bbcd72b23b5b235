"""Two deep models whose peak is their activations, for sweeps of the budget. Each can checkpoint its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from golden.case import Workload
from lowtide.demo.gpt import Block

DEPTH = 4


class Classifier(nn.Module):
    """The first `checkpointed` layers run under `torch.utils.checkpoint`."""

    def __init__(self, stem: nn.Module, layers: Iterable[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.stem, self.layers, self.head, self.checkpointed = stem, nn.ModuleList(layers), head, 0

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        x = self.stem(x)
        for index, layer in enumerate(self.layers):
            x = checkpoint(layer, x, use_reentrant=False) if index < self.checkpointed else layer(x)
        return F.cross_entropy(self.head(x).flatten(0, -2), labels.flatten())


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(_normed(inputs, outputs, 3, stride), nn.ReLU(), _normed(outputs, outputs, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else _normed(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def _normed(inputs: int, outputs: int, window: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs))


def transformer(scale: int = 1, depth: int = DEPTH) -> Workload:
    width, vocabulary = 128, 2000
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
    model = Classifier(nn.Embedding(vocabulary, width), (Block(width, 4) for _ in range(depth)), head)
    return Workload(model, tuple(torch.randint(vocabulary, (8 * scale, 256)) for _ in range(2)))


def resnet(scale: int = 1, depth: int = DEPTH) -> Workload:
    """Basic blocks, in two stages."""
    widths = [16] * (1 + depth // 2) + [32] * (depth - depth // 2)
    stem = nn.Sequential(_normed(3, 16, 3, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    model = Classifier(stem, map(Residual, widths, widths[1:]), head)
    return Workload(model, (torch.randn(32 * scale, 3, 64, 64), torch.randint(10, (32 * scale,))))


MODELS: dict[str, Callable[..., Workload]] = {"transformer": transformer, "resnet": resnet}
