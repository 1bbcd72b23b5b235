"""Curvature products as Hessian-free optimizers write them: several calls of `autograd.grad` on one forward."""

import torch
from torch.autograd import grad


def added(totals, terms):
    return [total + term.detach() for total, term in zip(totals, terms, strict=True)]


def zeros(weights):
    return [torch.zeros_like(weight) for weight in weights]


def hessian_product(loss, weights, vector):
    return grad(grad(loss, weights, create_graph=True), weights, vector, retain_graph=True)


def gauss_newton_product(loss, output, weights, vector):
    probe = torch.zeros_like(output, requires_grad=True)
    (change,) = grad(grad(output, weights, probe, create_graph=True), probe, vector)
    (curved,) = grad(grad(loss, output, create_graph=True), output, change, retain_graph=True)
    return grad(output, weights, curved, retain_graph=True)
