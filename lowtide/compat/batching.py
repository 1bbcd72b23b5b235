"""Tensors under `torch.vmap`, or under the older vmap that `is_grads_batched=True` uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._ops import OpOverload

# Takes tensors and Nones, and gives the like.
Function = Callable[[Sequence[Any]], Sequence[Any]]

_OLD_LEVELS = range(64)
_OLD_MODE = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]


def is_wrapped(value: object) -> bool:
    """Whether it is a tensor as the code inside one of `torch.func`'s transforms sees it."""
    return isinstance(value, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def is_batched(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (_is_old(tensor) or _functorch.is_batchedtensor(tensor))


def one_at_a_time(function: Function, tensors: Sequence[Any]) -> Sequence[Any]:
    """`function` of each item of the batch, with no vmap in force, and its results as a batch again."""
    if any(map(_is_old, tensors)):
        return _under_old_vmap(function, tensors)
    return _under_vmap(function, tensors) if any(map(is_batched, tensors)) else function(tensors)


def _under_vmap(function: Function, tensors: Sequence[Any]) -> Sequence[Any]:
    interpreter = retrieve_current_functorch_interpreter()
    level = interpreter.level()
    unwrapped = [(None, None) if x is None else _functorch._unwrap_batched(x, level) for x in tensors]
    with interpreter.lower():
        if all(dim is None for _, dim in unwrapped):  # they are batches of an outer vmap
            return one_at_a_time(function, tensors)
        results = _stacked(function, unwrapped)
    return [None if x is None else _functorch._add_batch_dim(x, 0, level) for x in results]


def _under_old_vmap(function: Function, tensors: Sequence[Any]) -> Sequence[Any]:
    level = next(level for level in _OLD_LEVELS if any(_has_old_level(x, level) for x in tensors))
    unwrapped = [
        (torch._remove_batch_dim(x, level, 0, 0), 0) if _has_old_level(x, level) else (x, None) for x in tensors
    ]
    with torch._C._ExcludeDispatchKeyGuard(_OLD_MODE):  # it forbids draws, and a replay is one
        results = _stacked(function, unwrapped)
    return [None if x is None else torch._add_batch_dim(x, 0, level) for x in results]


def _stacked(function: Function, unwrapped: Sequence[tuple[Any, int | None]]) -> list[Tensor | None]:
    count = next(x.shape[dim] for x, dim in unwrapped if dim is not None)
    items = [[x if dim is None else x.select(dim, index) for x, dim in unwrapped] for index in range(count)]
    results = [one_at_a_time(function, item) for item in items]
    return [None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)]


def _is_old(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and _functorch.is_legacy_batchedtensor(tensor)


def _has_old_level(tensor: Any, level: int) -> bool:
    """Without that level, the tensor is expanded to the size that is given, here 0."""
    return _is_old(tensor) and torch._remove_batch_dim(tensor, level, 0, 0).shape[0] > 0


def can_be_vmapped(target: Any) -> bool:
    """Whether `vmap` has a rule for it, and would not loop."""
    key = "FuncTorchBatched"
    return isinstance(target, OpOverload) and torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)


def vmapped(function: Callable[..., Any], dims: tuple[int | None, ...], args: Sequence[Any]) -> Any:
    """It works where the caller's transforms have been switched off."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.FuncTorchDynamicLayerFrontMode, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.FuncTorchDynamicLayerBackMode, False),
    ):
        return torch.vmap(function, dims)(*args)
