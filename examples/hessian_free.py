"""Hessian-free training: each step solves (G + damping) d = -gradient by conjugate gradients, G being Gauss-Newton.

The gradient comes from a large sample, the curvature from a small one, and the loss that judges the step from a
third. `lowtide.accumulate` computes all three in the memory of one mini-batch. The task is to tell spirals apart.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import lowtide

ARMS, BATCH = 3, 256


def spirals(batches):
    """Mini-batches of points, each with the arm that it lies on."""
    for _ in range(batches):
        arm, radius = torch.randint(ARMS, (BATCH,)), 0.1 + torch.rand(BATCH)
        angle = 2 * math.pi * arm / ARMS + 5 * radius + 0.15 * torch.randn(BATCH)
        yield 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def conjugate_gradients(multiply, target, iterations):
    """An x with multiply(x) near `target`, and the fall that the quadratic model predicts there."""
    x, residual, direction = torch.zeros_like(target), target, target
    for _ in range(iterations):
        if residual.norm() <= 1e-2 * target.norm():
            break
        product, before = multiply(direction), residual @ residual
        length = before / (direction @ product)
        x, residual = x + length * direction, residual - length * product
        direction = residual + (residual @ residual / before) * direction
    return x, x @ (target + residual) / 2


def hessian_free_step(model, damping, **options):
    """Update the model. Returns the loss afterwards and the next damping."""
    loss_data, curvature_data = list(spirals(8)), list(spirals(2))

    def total(batches, **wanted):
        return lowtide.accumulate(model, F.cross_entropy, batches, **wanted, **options)

    def multiply(vector):
        return total(curvature_data, gradient=False, gauss_newton=vector).gauss_newton_product + damping * vector

    def loss_at(weights):
        vector_to_parameters(weights, model.parameters())
        return total(loss_data, gradient=False).loss

    gradient = parameters_to_vector(total(spirals(16)).gradient)  # a generator: never all in memory
    direction, predicted = conjugate_gradients(multiply, -gradient, iterations=20)

    start = parameters_to_vector(model.parameters()).detach()
    before, after = loss_at(start), loss_at(start + direction)
    # Levenberg-Marquardt: trust the quadratic model more where it was right.
    agreement = (before - after) / predicted
    damping *= 0.5 if agreement > 0.75 else 1 if agreement > 0.25 else 2
    for length in (0.5, 0.25, 0.125, 0):
        if after <= before:
            break
        after = loss_at(start + length * direction)
    return after.item(), damping


def train(steps, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, ARMS))
    losses, damping = [], 0.03
    for step in range(steps):
        loss, damping = hessian_free_step(model, damping, **options)
        losses.append(loss)
        print(f"step {step:2}  loss {loss:.4f}  damping {damping:.2g}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--executor", choices=["aten", "inductor"], default="aten")
    train(**vars(parser.parse_args()))
