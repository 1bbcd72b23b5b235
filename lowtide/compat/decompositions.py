"""torch's own definitions of composite ops in terms of simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

aten = torch.ops.aten

_BEYOND_CORE = [
    aten._log_softmax, aten._softmax, aten.logsumexp, aten.linalg_vector_norm, aten.native_layer_norm,
    aten.native_layer_norm_backward, aten.var_mean, aten.var, aten.std, aten.addmv, aten.xlogy, aten.dist,
    aten.narrow_copy, aten.permute_copy, aten.unbind_copy, aten.view_copy,
]  # fmt: skip


def _eye(rows: int, columns: int | None = None, *, dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
    """torch's own counts in the narrowest type that will do, such as uint16, which `arange` has no kernel for."""
    down, across = (torch.arange(size, device=device) for size in (rows, rows if columns is None else columns))
    return (down.unsqueeze(1) == across).to(dtype or torch.get_default_dtype())


MENDED: dict[Any, Callable[..., Any]] = {aten.eye.default: _eye, aten.eye.m: _eye}


@cache
def composite_definitions() -> dict[Any, Callable[..., Any]]:
    return {**dict(core_aten_decompositions().items()), **get_decompositions(_BEYOND_CORE), **MENDED}


def reduced_losses() -> dict[Any, Callable[..., Any]]:
    """ATen's kernels for these return a scalar that keeps the memory of all the elementwise losses."""
    return get_decompositions([aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss])
