"""Deep models whose layers are tied to each other, and to the rest, in every way that folding must get right."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32
FEATURES = (
    "dropout", "batch_norm", "shared_weight", "shared_input", "sliced_input", "side_loss", "returns_hidden",
    "long_skip", "two_streams", "frozen_start", "own_scalar", "checkpoint", "view_across", "counter",
)  # fmt: skip


class Layer(nn.Module):
    def __init__(self, activation, features):
        super().__init__()
        self.activation, self.features = activation, features
        self.norm = nn.BatchNorm1d(WIDTH) if "batch_norm" in features else nn.LayerNorm(WIDTH)
        self.up, self.gate = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if "counter" in self.features:
            self.calls.add_(x.detach().mean())
        x = self.norm(x)
        hidden = self.activation(self.up(x)) * self.gate(x).sigmoid()
        hidden = F.dropout(hidden, 0.25 * ("dropout" in self.features))
        return x.sin() * 0.1 + self.down(hidden * hidden.square().mean(-1, keepdim=True).add(1).rsqrt()).tanh()


class Stacked(nn.Module):
    """`kinds` is how many kinds of layer take turns."""

    def __init__(self, depth=8, kinds=1, features=()):
        super().__init__()
        self.features = features
        activations = [F.gelu, F.silu, torch.tanh][:kinds]
        self.layers = nn.ModuleList(Layer(activations[index % kinds], features) for index in range(depth))
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scales = nn.Parameter(torch.rand(depth, WIDTH))
        if "frozen_start" in features:
            self.layers[:2].requires_grad_(False)

    def forward(self, x, y):
        has = self.features.__contains__
        context, other, side, seen = x.cos(), x.sin(), 0, []
        for index, layer in enumerate(self.layers):
            update = checkpoint(layer, x, use_reentrant=False) if has("checkpoint") else layer(x)
            update = self.mix(update) if has("shared_weight") else update
            update = update * context if has("shared_input") else update
            update = update * self.scales[index] if has("sliced_input") else update
            update = update / (index + 2) if has("own_scalar") else update
            update = update + seen[-2] if has("long_skip") and index > 1 else update
            if has("two_streams"):
                update, other = update + other.tanh(), other * 0.5 + update
            side = side + update.square().mean() if has("side_loss") else side
            x = (x + update).t().contiguous().t() if has("view_across") else x + update
            seen.append(x)
        loss = F.cross_entropy(self.head(x), y) + side
        return (loss, seen) if has("returns_hidden") else loss


def random_stack(seed):
    rng = random.Random(seed)
    features = set(rng.sample(FEATURES, rng.randint(2, 4)))
    if "checkpoint" in features:
        features -= {"counter", "batch_norm"}  # eager's checkpoint would update these twice
    return Stacked(rng.randint(7, 9), features=tuple(sorted(features)))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = Layer(F.gelu, ("dropout",)), nn.Linear(WIDTH, WIDTH)

    def forward(self, batches):
        return sum(F.cross_entropy(self.head(self.layer(x)), y) for x, y in batches) / len(batches)


def batch(rows=512):
    return torch.randn(rows, WIDTH), torch.randint(WIDTH, (rows,))


class Residual(nn.Sequential):
    """Its many ops that save nothing keep it from being joined with its neighbours for its length."""

    def __init__(self, width):
        super().__init__(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        update = super().forward(x)
        for _ in range(14):
            update = update * 0.99
        return x + update
