"""torch's own definitions of composite ops in terms of simpler ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

aten = torch.ops.aten

_BEYOND_CORE = [
    aten._log_softmax, aten._softmax, aten.logsumexp, aten.linalg_vector_norm, aten.native_layer_norm,
    aten.native_layer_norm_backward, aten.var_mean, aten.var, aten.std, aten.addmv, aten.xlogy, aten.dist,
    aten.narrow_copy, aten.permute_copy, aten.unbind_copy, aten.view_copy,
]  # fmt: skip
_NORMS = [
    aten.native_group_norm, aten.native_group_norm_backward, aten.native_batch_norm, aten.native_batch_norm_backward,
    aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional,
    aten.cudnn_batch_norm, aten.cudnn_batch_norm_backward,
]  # fmt: skip


def _eye(rows: int, columns: int | None = None, *, dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
    """torch's own counts in the narrowest type that will do, such as uint16, which `arange` has no kernel for."""
    down, across = (torch.arange(size, device=device) for size in (rows, rows if columns is None else columns))
    return (down.unsqueeze(1) == across).to(dtype or torch.get_default_dtype())


MENDED: dict[Any, Callable[..., Any]] = {aten.eye.default: _eye, aten.eye.m: _eye}


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    classes: Any = labels.max().item() + 1 if num_classes == -1 else num_classes
    aten._assert_async.msg(((labels >= 0) & (labels < classes)).all(), "a label of one_hot is out of bounds")
    return (labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)).long()


@contextmanager
def checking_one_hot() -> Iterator[None]:
    """torch 2.11 traces `one_hot` without its check of the labels. Later versions keep their own definition."""
    op = aten.one_hot.default
    with mock.patch.dict(op.py_kernels, {torch._C.DispatchKey.CompositeImplicitAutograd: _one_hot} | op.py_kernels):
        op._dispatch_cache.clear()
        try:
            yield
        finally:
            op._dispatch_cache.clear()


@cache
def composite_definitions() -> dict[Any, Callable[..., Any]]:
    return {**dict(core_aten_decompositions().items()), **get_decompositions(_BEYOND_CORE), **MENDED}


@cache
def norm_definitions() -> dict[Any, Callable[..., Any]]:
    table = dict(get_decompositions(_NORMS))

    def frozen(*args: Any) -> Any:
        """torch's own definition calls an op that counts as writing the statistics."""
        return table[aten.native_batch_norm.default](*args[:5], False, *args[5:])

    return table | {aten._native_batch_norm_legit_no_training.default: frozen}


def reduced_losses() -> dict[Any, Callable[..., Any]]:
    """ATen's kernels for these return a scalar that keeps the memory of all the elementwise losses."""
    return get_decompositions([aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss])
