"""A checkpoint around a Triton kernel of the user's."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from tests.gpu.observe import usage_of

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

BLOCK = 512


@triton.jit
def _add_square(x, y, out, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    loaded = tl.load(x + offsets)
    tl.store(out + offsets, loaded * loaded + tl.load(y + offsets))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        _add_square[(x.numel() // BLOCK,)](x, x, out := torch.empty_like(x), BLOCK)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul(2).add_(1).mul_(gradient)


@pytest.mark.brief
def test_a_triton_kernel_is_recomputed():
    with torch.device("cuda"):
        ups, downs = ([nn.Linear(*sizes) for _ in range(6)] for sizes in [(64, 1024), (1024, 64)])
        x = torch.zeros(8192, 64)

    def loss(x):
        for up, down in zip(ups, downs, strict=True):
            x = x + checkpoint(lambda x, up, down: down(Square.apply(up(x))), x, up, down, use_reentrant=False)
        return x.sum()

    lean = lowtide.apply_passes(loss, executor="aten", strict=True)
    assert usage_of(lambda: lean(x).backward()).requested <= 1.01 * usage_of(lambda: loss(x).backward()).requested
    assert not lowtide.explain(lean, x).plans[0].as_written
