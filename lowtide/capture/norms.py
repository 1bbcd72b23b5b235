"""The norm of a whole tensor stays ATen's call, so that clipping scales gradients by eager's very number.

On a CPU, ATen's float32 norm of millions of elements is off in the fourth digit. A generated kernel would be closer to
the truth, and would move every update and the logged norm away from eager's by that much.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

_NORM = torch.ops.aten.linalg_vector_norm.default


def with_whole_norms(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    return {**table, _NORM: partial(_norm, table[_NORM])} if _NORM in table else dict(table)


def _norm(usual: Callable[..., Any], x: Tensor, order: float = 2, dim: Any = None, *more: Any, **options: Any) -> Any:
    return NotImplemented if dim is None else usual(x, order, dim, *more, **options)
