"""One mini-batch's loss, gradient and curvature products, all from a single forward pass.

This is ordinary autograd code. It is compiled where it can be traced, and runs as written elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import tree_flatten, tree_unflatten
from lowtide.training.checks import require_scalar

Vector = list[Tensor]  # one tensor for each trainable parameter
Sparse = Sequence[Tensor | None]  # the same, with None for zeros


@dataclass(frozen=True)
class Product:
    vector: Vector
    total: Vector


@dataclass(frozen=True)
class Sums:
    """The running totals. A quantity that was not asked for is None or an empty list."""

    loss: Tensor
    gradient: Vector | None
    hessian: list[Product]
    gauss_newton: list[Product]


def add_batch(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    parameters: Vector,
    sums: Sums,
    inputs: Any,
    target: Any,
    weight: Tensor,
) -> None:
    """Add `weight` times this mini-batch's quantities into `sums`."""
    output = _call(model, inputs)
    if sums.gauss_newton:
        output, outputs, seam = _with_seam(output)
    loss = require_scalar(loss_fn(output, target), "loss_fn") * weight
    sums.loss.add_(loss.detach())

    if sums.gradient is not None or sums.hessian:
        gradient = _pull_back([loss], parameters, [torch.ones_like(loss)], differentiable=len(sums.hessian) > 0)
        if sums.gradient is not None:
            _add(sums.gradient, gradient)
        for product in sums.hessian:
            _add(product.total, _pull_back(gradient, parameters, product.vector))

    if sums.gauss_newton:
        slopes = _pull_back([loss], seam, [torch.ones_like(loss)], differentiable=True)
        if not any(slope is not None and (slope.dim() > 0 or slope.requires_grad) for slope in slopes):
            raise ValueError(
                "a Gauss-Newton product needs loss_fn to compute the loss from the model's predictions, returned "
                "as a tensor or in a tuple, list or dict; here it reads none, or only a loss that the model computed"
            )
        # Jᵀu is linear in u, so pulling v back through it to u gives Jv with no second forward pass.
        u = [slope.view_as(slope) if slope is not None and slope.requires_grad else None for slope in slopes]
        jt_u = _pull_back(outputs, parameters, u, differentiable=True)
        for product in sums.gauss_newton:
            j_v = _pull_back(jt_u, u, product.vector)
            h_j_v = _pull_back(slopes, seam, j_v)
            _add(product.total, _pull_back(outputs, parameters, h_j_v))


def _call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)


def _with_seam(output: Any) -> tuple[Any, Vector, Vector]:
    """Put a view of each differentiable tensor in `output` between the model and the loss.

    Returns the output to give to the loss, the model's tensors, and their views. Only the loss reads the views, so a
    derivative by one involves the loss alone, even if the model computes one output from another.
    """
    leaves, structure = tree_flatten(output)
    outputs, seam = [], []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            outputs.append(leaf)
            seam.append(leaf.view_as(leaf))
            leaves[index] = seam[-1].clone()  # the loss may work in place
    return tree_unflatten(leaves, structure), outputs, seam


def _pull_back(results: Sparse, sources: Sparse, cotangents: Sparse, *, differentiable: bool = False) -> Sparse:
    """`torch.autograd.grad`, with None for zero on both sides and constant results allowed."""
    pairs = [
        (result, cotangent)
        for result, cotangent in zip(results, cotangents, strict=True)
        if result is not None and cotangent is not None and result.requires_grad
    ]
    wanted = [source for source in sources if source is not None]
    if not pairs or not wanted:
        return [None] * len(sources)
    found = iter(
        torch.autograd.grad(
            [result for result, _ in pairs],
            wanted,
            [cotangent for _, cotangent in pairs],
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
    )
    return [None if source is None else next(found) for source in sources]


def _add(totals: Vector, terms: Sparse) -> None:
    for total, term in zip(totals, terms, strict=True):
        if term is not None:
            total.add_(term.detach())
