"""How a golden case is declared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.measure.results import first_loss


@dataclass
class Workload:
    """A model and one call's arguments.

    Without `step`, the model is compiled, and a step is its forward, a scaled backward from `loss(output)`
    and dropping the gradients. With it, `step` is compiled and is the whole step; `model` and `optimizer` are
    then the state that it uses.
    """

    model: nn.Module | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    step: Callable[..., Any] | None = None
    optimizer: torch.optim.Optimizer | None = None
    loss: Callable[[Any], Tensor] = first_loss


Builder = Callable[[int], Workload]


@dataclass(frozen=True)
class Case:
    name: str
    builder: Builder
    at_most: float | None = None
    low_precision: bool = False
    is_predicted: bool = True
    convolves: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, device: str = "cpu", scale: int = 1) -> Workload:
        """The same weights and data on every call. `scale` multiplies the batch."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.builder(scale)


CASES: dict[str, Case] = {}


def case(
    *,
    at_most: float | None = None,
    low_precision: bool = False,
    is_predicted: bool = True,
    convolves: bool = False,
    **options: Any,
) -> Callable[[Builder], Builder]:
    """Register a builder under its name.

    `at_most` is the share of eager's peak that lowtide may use. `low_precision` marks 16-bit matmuls, whose
    scratch memory depends on the CPU. `is_predicted=False` marks a step whose peak lies between its graphs, where
    `explain` does not look. `convolves` marks a peak with a convolution's scratch, of which the memory model knows
    only a bound for all CPUs. Other keywords go to `apply_passes`.
    """

    def register(builder: Builder) -> Builder:
        if builder.__name__ in CASES:
            raise ValueError(f"two golden cases are named {builder.__name__}")
        CASES[builder.__name__] = Case(
            builder.__name__, builder, at_most, low_precision, is_predicted, convolves, options
        )
        return builder

    return register
