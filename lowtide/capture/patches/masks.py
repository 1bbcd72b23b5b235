"""`hidden[mask] = value`. Its backward picks the masked rows, so it has a shape that depends on data."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    SliceVariable,
    TensorVariable,
    TupleVariable,
    VariableTracker,
)

from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, end_graph, inline, intercepts


@intercepts(TensorVariable, "method___setitem__", Reach.BACKWARD)
def _assignment(assign: Any, tensor: Any, tx: Any, key: Any, value: Any) -> VariableTracker:
    items = _items(key)
    if not _differentiates_a_mask(items, value):
        return assign(tensor, tx, key, value)
    if not (_is_mask(items[0]) and all(map(_takes_all, items[1:]))):
        _end_graph()
    target, mask, row = map(_example, (tensor, items[0], value))
    if row.dim() > target.dim() - mask.dim() or mask.shape != target.shape[: mask.dim()] or row.dtype != target.dtype:
        _end_graph()
    inline(tx, _fill_rows, [tensor, items[0], value], {})
    return ConstantVariable.create(None)


@intercepts(TensorVariable, "call_method", Reach.BACKWARD)
def _index_put(call: Any, tensor: Any, tx: Any, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if name in ("index_put", "index_put_") and len(args) > 1 and _differentiates_a_mask(_items(args[0]), args[1]):
        _end_graph()
    return call(tensor, tx, name, args, kwargs)


def _end_graph() -> NoReturn:
    end_graph("values that need a gradient are assigned under a boolean mask", "Use torch.where or masked_scatter.")


def _fill_rows(target: Tensor, mask: Tensor, row: Tensor) -> None:
    chosen = mask.to(target.device).reshape(*mask.shape, *[1] * (target.dim() - mask.dim()))
    target.copy_(torch.where(chosen, row, target))


def _items(key: Any) -> list[Any]:
    key = key.realize()
    return (
        [item.realize() for item in key.items]
        if isinstance(key, (TupleVariable, ListVariable)) and key.items
        else [key]
    )


def _differentiates_a_mask(items: list[Any], value: Any) -> bool:
    return torch.is_grad_enabled() and any(map(_is_mask, items)) and value.is_tensor() and _example(value).requires_grad


def _is_mask(item: Any) -> bool:
    return item.is_tensor() and _example(item).dtype is torch.bool


def _takes_all(item: Any) -> bool:
    return isinstance(item, SliceVariable) and item.is_python_constant() and item.as_python_constant() == slice(None)


def _example(tensor: Any) -> Tensor:
    return tensor.as_proxy().node.meta["example_value"]
