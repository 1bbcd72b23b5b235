"""Keys and values that several heads share are not copied for each."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from tests.helpers import assert_same_as_eager, fired
from tests.test_parts import EXECUTORS


def as_transformers_does(heads):
    batch, count, length, width = heads.shape
    return heads[:, :, None].expand(batch, count, 3, length, width).reshape(batch, 3 * count, length, width)


class Grouped(nn.Module):
    def __init__(self, repeat, *, dtype=torch.float32, penalises_keys=False):
        super().__init__()
        self.repeat, self.dtype, self.penalises_keys = repeat, dtype, penalises_keys
        self.mix, self.turn = nn.Linear(16, 10 * 8), nn.Parameter(torch.rand(8))

    def forward(self, x, mask):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype is torch.bfloat16):
            q, k, v = self.mix(x).unflatten(-1, (10, 8)).transpose(1, 2).split([6, 2, 2], 1)
            k = self.repeat(k * self.turn)
            mixed = F.scaled_dot_product_attention(q, k.to(q.dtype), self.repeat(v).to(q.dtype), mask)
            return mixed * k.tanh() if self.penalises_keys else mixed


def batch():
    return torch.randn(3, 48, 16), torch.rand(3, 1, 48, 48) > 0.3


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("model", "is_shared"),
    [
        (Grouped(as_transformers_does), True),
        (Grouped(lambda heads: as_transformers_does(heads.double()).float()), True),
        (Grouped(as_transformers_does, dtype=torch.bfloat16), False),
        (Grouped(lambda heads: heads.repeat_interleave(3, 1)), True),
        (Grouped(lambda heads: heads.repeat(1, 3, 1, 1)), False),
        (Grouped(lambda heads: heads[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)), False),
    ],
    ids=["expanded", "cast", "16 bits", "interleaved", "tiled", "tiled by a view"],
)
def test_only_neighbouring_copies_are_shared(model, is_shared, executor):
    report = assert_same_as_eager(model, *batch(), executor=executor)
    assert ("shared_heads" in fired(report)) == is_shared


def test_copies_with_another_reader_get_its_gradient_too():
    assert_same_as_eager(Grouped(as_transformers_does, penalises_keys=True), *batch(), executor="aten")


def test_the_callers_keys_may_change_before_backward():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(4, 1), k.repeat_interleave(4, 1)).square().sum()

    q, k = torch.randn(2, 8, 64, 8, requires_grad=True), torch.randn(2, 2, 64, 8)
    losses = [function(q, k) for function in (lowtide.apply_passes(attend, executor="aten", strict=True), attend)]
    k.data.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(loss, q) for loss in losses))
