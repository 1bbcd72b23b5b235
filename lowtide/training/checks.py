"""Argument checks that `accumulate` and `truncated_backward` share."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from torch import Tensor


def require_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")


def require_scalar(loss: Any, producer: str) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss from {producer} must be a scalar tensor, not a {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(f"the loss from {producer} must be a scalar, but has shape {tuple(loss.shape)}; reduce it")
    return loss.reshape(())


def require_count(count: Any) -> float:
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if not isinstance(count, Real) or not 0 <= float(count) < math.inf:
        raise ValueError(f"count must return one finite number that is not negative, not {count!r}")
    return count  # type: ignore[return-value]
