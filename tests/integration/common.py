"""A small language model, and a whole training run checked against eager."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.compare import assert_same
from lowtide.measure.meter import MIB, working_bytes
from lowtide.measure.reference import in_float64, recorded_draws, widen_in_place
from lowtide.measure.results import snapshot

WIDTH, VOCAB, LENGTH = 32, 2003, 125

with_aten = partial(lowtide.apply_passes, executor="aten", strict=True)
with_inductor = partial(lowtide.apply_passes, strict=True)


def unchanged(target):
    return target


class TiedModel(nn.Module):
    """Returns the logits, and before them the loss if it is given targets."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(dropout))
            for _ in range(2)
        )
        self.embedding.weight = self.head.weight

    def trunk(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden

    def forward(self, tokens, targets=None):
        logits = self.head(self.trunk(self.embedding(tokens)))
        return logits if targets is None else (loss_of(logits, targets), logits)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batches(count, rows=8, seed=0):
    tokens = torch.randint(VOCAB, (count, 2, rows, LENGTH), generator=torch.Generator().manual_seed(seed))
    return [(inputs.clone(), targets.clone()) for inputs, targets in tokens]


@dataclass
class Peaks:
    eager: int
    lowtide: int

    def __post_init__(self):
        print(f"peak: {self.eager / MIB:.1f} MiB in eager, {self.lowtide / MIB:.1f} with lowtide")

    @property
    def share(self):
        return self.lowtide / self.eager


def assert_trains_like_eager(build, train, prepare=with_aten):
    """`train(build(), prepare)` trains, and returns its results and a function that trains some more."""

    def seeded():
        torch.manual_seed(0)
        return build()

    model, wide = seeded(), seeded()
    with recorded_draws() as draws:
        torch.manual_seed(1)
        eager, more_eagerly = train(model, unchanged)
    eager = snapshot(eager)
    widen_in_place(wide)
    with in_float64(draws):
        reference, _ = train(wide, unchanged)
    model = seeded()
    torch.manual_seed(1)
    actual, more = train(model, prepare)
    assert_same(actual, eager, reference)
    return Peaks(working_bytes(more_eagerly), working_bytes(more))
