"""The norm of a whole tensor stays one op, so that the parts of a global norm can be left to ATen."""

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
