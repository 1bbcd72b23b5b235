"""Batch normalisation's sums in float64, which is how ATen takes them on a CPU.

Generated kernels would take them in float32, with several times eager's error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowtide.graph.ops import Family, info_of
from lowtide.target.devices import target_of

Decompositions = Mapping[Any, Callable[..., Any]]


def with_wide_statistics(table: Decompositions) -> dict[Any, Callable[..., Any]]:
    norms = [op for op in table if info_of(op).family is Family.BATCH_NORM]
    return {**table, **{op: partial(_widely, table[op]) for op in norms}}


def _widely(define: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _WideSums():
        return define(*args, **kwargs)


class _WideSums(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func not in (torch.sum, torch.var_mean)
            or not target_of(args[0].device).is_cpu
            or args[0].dtype != torch.float32
        ):
            return func(*args, **kwargs or {})
        result = func(args[0].double(), *args[1:], **kwargs or {})
        return result.float() if isinstance(result, Tensor) else tuple(each.float() for each in result)
