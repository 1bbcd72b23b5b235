"""Tensor subclasses are traced through, and a quantised weight is made whole only while a matmul reads it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import lowtide
from lowtide.measure.meter import working_bytes

WIDTH, HIDDEN, LAYERS = 256, 1024, 4


def compiled(target, **options):
    return lowtide.apply_passes(target, **{"executor": "aten", "strict": True, **options})


def pair(*shape):
    return TwoTensor(torch.randn(shape), torch.randn(shape))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_subclass_of_two_tensors_gets_both_gradients_at_any_size(is_hooked):
    def function(rows, weight, bias):
        return (rows @ weight + bias).tanh(), bias.square()

    ours, weight, bias = compiled(function), pair(8, 5).requires_grad_(), pair(5).requires_grad_()
    if is_hooked:
        weight.register_hook(lambda gradient: 2 * gradient)
    for count in (3, 7, 4):
        rows, tangent = pair(count, 8).requires_grad_(), pair(count, 5)
        outputs = [each(rows, weight, bias)[0] for each in (ours, function)]
        got, expected = ([x, *torch.autograd.grad(x, (rows, weight, bias), tangent)] for x in outputs)
        torch.testing.assert_close([(x.a, x.b) for x in got], [(x.a, x.b) for x in expected])


@pytest.mark.parametrize("changed", ["frozen", "trained", "output"])
def test_a_saved_subclass_that_is_changed_raises_as_in_eager(changed):
    tensors = {"frozen": pair(8, 8), "trained": pair(5, 8).requires_grad_()}
    rows = pair(3, 8).requires_grad_()
    tensors["output"] = compiled(lambda a, b, c: (a @ b @ c).exp())(rows, tensors["frozen"], tensors["trained"].t())
    with torch.no_grad():
        tensors[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors["output"].sum().backward()


def test_a_widened_queue_is_no_quantised_weight_and_may_change_before_backward():
    class Contrast(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.linspace(-1, 1, 64).view(8, 8).bfloat16())

        def forward(self, rows):
            return (rows @ self.queue.float()).square().sum()

    def gradient(model):
        loss = model(rows := torch.ones(3, 8, requires_grad=True))
        model.queue.zero_()
        return torch.autograd.grad(loss, rows)

    torch.testing.assert_close(gradient(compiled(Contrast())), gradient(Contrast()))


class Int8(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(outputs, 1) / (127 * inputs**0.5))

    def forward(self, rows):
        return F.linear(rows, self.codes.to(rows.dtype) * self.scale)


def torchao_int8(inputs, outputs):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(linear := nn.Linear(inputs, outputs, bias=False).requires_grad_(False), Int8WeightOnlyConfig())
    return linear


class NF4(nn.Module):
    def __init__(self, inputs, outputs):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

        super().__init__()
        self.linear = linear_nf4
        self.weight = nn.Parameter(to_nf4(torch.randn(outputs, inputs) / inputs**0.5), requires_grad=False)

    def forward(self, rows):
        return self.linear(rows, self.weight)


class Adapted(nn.Module):
    def __init__(self, frozen, inputs, outputs):
        super().__init__()
        self.frozen, self.down, self.up = frozen(inputs, outputs), nn.Linear(inputs, 2), nn.Linear(2, outputs)

    def forward(self, rows):
        return self.frozen(rows) + self.up(self.down(rows))


class Tuned(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(Adapted(frozen, WIDTH, HIDDEN), nn.GELU(), Adapted(frozen, HIDDEN, WIDTH))
            for _ in range(LAYERS)
        )

    def forward(self, rows):
        for layer in self.layers:
            rows = rows + layer(rows)
        return rows.square().mean()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("frozen", "samples", "options"),
    [
        (Int8, 1, {"budget": "1GiB"}),
        slow(Int8, 1, {"executor": "inductor"}),
        slow(Int8, 64, {"budget": "min"}),
        slow(torchao_int8, 1, {}),
        slow(NF4, 1, {}),
        slow(NF4, 1, {"executor": "inductor"}),
        slow(NF4, 64, {"budget": "min"}),
    ],
)
def test_a_quantised_weight_is_not_kept_whole(frozen, samples, options):
    model, eager, rows = compiled(Tuned(frozen), **options), Tuned(frozen), torch.randn(samples, 32, WIDTH)
    for each in (model, eager):
        each(rows).backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)
    all_whole = 2 * LAYERS * WIDTH * HIDDEN * 4
    assert working_bytes(lambda: model(rows).backward()) < 0.7 * all_whole
