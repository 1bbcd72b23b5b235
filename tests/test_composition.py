"""Rewrites that must work together in one plan."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.lazy.recorder import memory_of
from lowtide.search.pick import preferring
from tests.helpers import assert_same_as_eager, fired
from tools.fuzz.forcing import forcing_parts

WIDTH, HIDDEN, VOCABULARY = 16, 4096, 640


class Deep(nn.Module):
    """Its logits are under a twentieth of its activations, as a deep model's are."""

    def __init__(self, trains_its_head):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(trains_its_head)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)) for _ in range(3)
        )

    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.words(tokens)
            for block in self.blocks:
                x = x + block(x)
            logits = F.linear(x, self.words.weight)
            return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten()), logits


@pytest.mark.parametrize("trains_its_head", [False, True], ids=["frozen head", "tied head"])
def test_a_plan_in_parts_makes_no_logits_for_a_trainer_that_only_casts_them(trains_its_head):
    eager, tokens = Deep(trains_its_head), torch.randint(VOCABULARY, (8, 128))
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", disable=["shard", "recompute"], strict=True)
    with forcing_parts(3):
        loss, logits = model(tokens)
        cast = logits.float()
        loss.backward()
        assert {"parts", "defer_output"} <= set(fired(lowtide.explain(model, tokens)))
    assert memory_of(cast) is not None
    with torch.no_grad():
        model.words.weight.zero_()
    expected_loss, expected = eager(tokens)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-3, atol=0)
    torch.testing.assert_close(cast, expected.float(), rtol=2**-7, atol=2**-7 * expected.abs().max().item())


class Tied(nn.Module):
    """Its table outweighs its activations."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4096, 64)
        self.block = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64))

    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.words(tokens)
            logits = F.linear(x + self.block(x), self.words.weight) / 64
            return F.cross_entropy(logits.float(), tokens.roll(1))


def test_a_tied_heads_gradient_waits_in_16_bits():
    with preferring(lambda setting: "widen_late" in setting.rules):
        report = assert_same_as_eager(Tied(), torch.randint(4096, (256,)), executor="aten", shard_size=32)
    assert "widen_late" in fired(report)
