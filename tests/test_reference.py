"""The float64 run stays in float64 and sees eager's random numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowtide.measure.reference import ReplayError, float64_copy, in_float64, independent_copy, recorded_draws

CASTS = {
    "float": lambda x: x.float(),
    "to": lambda x: x.to(torch.float32),
    "bfloat16": lambda x: x.bfloat16(),
    "type": lambda x: x.type(torch.float16),
    "dtype argument": lambda x: x.sum(0, keepdim=True, dtype=torch.float32),
    "factory": lambda x: torch.zeros(1, 1, dtype=torch.float32).add_(x),
    "default factory": lambda x: torch.zeros(1, 1).add_(x),
    "literal": lambda x: torch.tensor([[0.0]], dtype=torch.float32).add_(x),
    "autocast": torch.autocast("cpu", torch.bfloat16)(lambda x: x @ torch.ones(1, 1)),
    "captured float32": lambda x, one=torch.ones(1, 1): x @ one,  # noqa: B008
}


@pytest.mark.parametrize("cast", CASTS)
def test_no_cast_loses_precision(cast):
    fine = 1 + 2**-40
    x = torch.tensor([[fine]], dtype=torch.float64, requires_grad=True)
    with in_float64():
        y = CASTS[cast](x)
        (y * fine).sum().backward()
    assert (y.item(), x.grad.item()) == (fine, fine)
    assert torch.get_default_dtype() == torch.float32


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "fused dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "noise": lambda x: x * torch.randn_like(x) + torch.rand(x.shape),
    "in place": lambda x: x * torch.empty_like(x).uniform_(),
    "sampling": lambda x: x.gather(-1, torch.multinomial(x.flatten(0, 2).softmax(-1), 1).view(2, 2, 8, 1)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "attention dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_are_replayed(draw):
    x = torch.randn(2, 2, 8, 16, requires_grad=True)
    wide = float64_copy(x)
    with recorded_draws() as draws:
        DRAWS[draw](x).square().sum().backward()
    with in_float64(draws):
        DRAWS[draw](wide).square().sum().backward()
    assert (wide.grad - x.grad).norm() < 1e-5 * x.grad.norm()


def test_recording_does_not_change_the_draws():
    torch.manual_seed(1)
    with recorded_draws():
        recorded = F.dropout(torch.ones(100))
    torch.manual_seed(1)
    assert torch.equal(recorded, F.dropout(torch.ones(100)))


@pytest.mark.parametrize(("sizes", "message"), [([], "unused"), ([4], "other sizes"), ([3, 3], "no recorded draw")])
def test_a_run_that_draws_differently_is_an_error(sizes, message):
    with recorded_draws() as draws:
        torch.rand(3)
    with pytest.raises(ReplayError, match=message), in_float64(draws):
        list(map(torch.rand, sizes))


def test_a_draw_inside_a_kernel_is_an_error():
    with pytest.raises(ReplayError, match="inside its kernel"), recorded_draws():
        F.rrelu(torch.randn(3), training=True)


def test_a_copy_keeps_ties_and_integers_and_leaves_the_original():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    wide, tokens = float64_copy((model, torch.arange(4)))
    assert wide[1].weight is wide[0].weight
    assert (wide[0].weight.dtype, wide[2].running_mean.dtype) == (torch.float64, torch.float64)
    assert (tokens.dtype, model[0].weight.dtype) == (torch.int64, torch.float32)


def test_a_copy_keeps_strides():
    sliced = torch.randn(4, 6, requires_grad=True)[:, ::2]
    copied = independent_copy(sliced)
    assert (copied.stride(), copied.is_leaf, copied.requires_grad) == (sliced.stride(), True, True)


def test_a_grouped_matmul_has_a_float64_form():
    def step(rows, experts):
        result = torch.nn.functional.grouped_mm(rows, experts, offs=torch.tensor([4, 4, 12], dtype=torch.int32))
        return result, *torch.autograd.grad(result.square().sum(), (rows, experts))

    inputs = torch.randn(12, 8, requires_grad=True), torch.randn(3, 8, 16, requires_grad=True)
    wide = float64_copy(inputs)
    with in_float64():
        reference = step(*wide)
    torch.testing.assert_close(step(*inputs), [each.float() for each in reference], rtol=1e-4, atol=1e-4)
    assert {each.dtype for each in reference} == {torch.float64}
