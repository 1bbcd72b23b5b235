"""Vectors in parameter space, in the forms that users keep them. A product comes back in the form of its vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowtide.training.derivatives import Product, Vector

# One tensor for each parameter, or a sequence of such; or flat: a tensor of n elements, or one of shape (k, n).
Vectors = Tensor | Sequence[Tensor] | Sequence[Sequence[Tensor]]


@dataclass(frozen=True)
class Request:
    products: list[Product]
    flat: bool
    several: bool

    @classmethod
    def parse(cls, given: Vectors | None, parameters: dict[str, Tensor], argument: str) -> Request:
        vectors: Sequence[Any]
        if given is None:
            return cls([], flat=False, several=False)
        if isinstance(given, Tensor):
            several = given.dim() == 2
            vectors = [_unflatten(row, parameters, argument) for row in (given if several else [given])]
        elif isinstance(given, Sequence):
            several = any(isinstance(entry, Sequence) for entry in given)
            vectors = given if several else [given]
        else:
            raise TypeError(f"{argument} must be a tensor or a list of tensors, not a {type(given).__name__}")
        if not vectors:
            raise ValueError(f"{argument} holds no vector")
        products = [Product(_matched(vector, parameters, argument), zeros(parameters)) for vector in vectors]
        return cls(products, isinstance(given, Tensor), several)

    def answer(self, totals: list[Vector]) -> Any:
        if not totals:
            return None
        if self.flat:
            rows = torch.cat([part.reshape(-1) for total in totals for part in total]).view(len(totals), -1)
            return rows if self.several else rows[0]
        return totals if self.several else totals[0]


def zeros(parameters: dict[str, Tensor]) -> Vector:
    """An accumulator for each parameter, in at least float32, because a long sum in 16 bits stops growing."""
    return [torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in parameters.values()]


def _unflatten(vector: Tensor, parameters: dict[str, Tensor], argument: str) -> Vector:
    sizes = [parameter.numel() for parameter in parameters.values()]
    if vector.shape != (sum(sizes),):
        raise ValueError(
            f"{argument}: a flat vector has shape {tuple(vector.shape)}, "
            f"but the trainable parameters have {sum(sizes)} elements"
        )
    # Copies, since views of one tensor would reach the compiler as inputs that alias each other.
    return [part.reshape(p.shape).clone() for part, p in zip(vector.split(sizes), parameters.values(), strict=True)]


def _matched(vector: Any, parameters: dict[str, Tensor], argument: str) -> Vector:
    if len(vector) != len(parameters):
        raise ValueError(
            f"{argument}: a vector has {len(vector)} tensors, but the model has {len(parameters)} trainable parameters"
        )
    for part, (name, parameter) in zip(vector, parameters.items(), strict=True):
        if not isinstance(part, Tensor) or part.shape != parameter.shape:
            found = f"has shape {tuple(part.shape)}" if isinstance(part, Tensor) else f"is a {type(part).__name__}"
            raise ValueError(f"{argument}: the part for {name} {found}, but {name} has shape {tuple(parameter.shape)}")
    return [part.detach().to(parameter) for part, parameter in zip(vector, parameters.values(), strict=True)]
