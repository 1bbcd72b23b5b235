"""Weights broadcast over a batch, which eager copies or differentiates once per sample, and weights used twice."""

import torch
from torch import nn

from golden.case import Workload, case

WIDTH = 256


class Product(nn.Module):
    def __init__(self, product, *shapes):
        super().__init__()
        self.product = product
        self.weights = nn.ParameterList(torch.randn(shape) / WIDTH**0.5 for shape in shapes)

    def forward(self, x):
        return self.product(x, *self.weights.parameters()).tanh().square().mean()


def batch(*shape):
    return (torch.randn(shape, requires_grad=True),)


@case(at_most=1 / 5)
def partial_broadcast(scale):
    return Workload(Product(lambda x, w: x @ w, (4, WIDTH, WIDTH)), batch(48 * scale, 4, 4, WIDTH))


@case(at_most=1 / 5)
def weight_on_the_left(scale):
    return Workload(Product(lambda x, w: w @ x, (4, 1, WIDTH, WIDTH)), batch(4, 48 * scale, WIDTH, 4))


@case(at_most=1 / 5)
def matrix_times_vectors(scale):
    model = Product(lambda x, w: (w @ x.unsqueeze(-1)).squeeze(-1), (4, WIDTH, WIDTH))
    return Workload(model, batch(48 * scale, 4, WIDTH))


@case(at_most=1 / 5)
def expand_and_bmm(scale):
    model = Product(lambda x, w: torch.bmm(x, w.expand(x.shape[0], -1, -1)), (WIDTH, WIDTH))
    return Workload(model, batch(256 * scale, 4, WIDTH))


@case(at_most=1 / 5)
def expand_and_baddbmm(scale):
    def affine(x, weight, bias):
        return torch.baddbmm(bias, x, weight.expand(x.shape[0], -1, -1), beta=0.5, alpha=2)

    return Workload(Product(affine, (WIDTH, WIDTH), (WIDTH,)), batch(256 * scale, 4, WIDTH))


@case(at_most=1 / 5)
def frozen_strided_weight(scale):
    model = Product(lambda x, w: x.transpose(1, 2) @ w[:, ::2].mT, (4, 2 * WIDTH, WIDTH)).requires_grad_(False)
    return Workload(model, batch(64 * scale, 3, 4, WIDTH))


@case(at_most=1 / 5)
def multiply_then_sum(scale):
    return Workload(Product(lambda x, w: (x[:, None, :] * w).sum(-1), (WIDTH, WIDTH)), batch(192 * scale, WIDTH))


class Recurrence(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.Linear(width, width, bias=False)

    def forward(self, inputs):
        state = inputs[0]
        for x in inputs[1:]:
            state = torch.tanh(self.cell(state) + x)
        return state.square().mean()


@case(at_most=2 / 3)
def reused_weight(scale):
    return Workload(Recurrence(2304), batch(5, 16 * scale, 2304))
