"""Other ways to write a call, which a record can hold and the tiler can divide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import OpOverload, named_arguments
from lowtide.graph.domains import are_within

aten = torch.ops.aten

_FILLS = ("zeros", "ones", "full", "empty")
_CONSTANTS = {getattr(aten, form.format(fill)) for fill in _FILLS for form in ("{}", "new_{}", "{}_like")}


def is_constant(op: OpOverload) -> bool:
    """Whether all elements of its result are equal, or may be."""
    return op.overloadpacket in _CONSTANTS


def as_repeated(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], like: Tensor) -> Tensor | None:
    """The call's result, which is `like`, as an expanded tensor, if it has one element or repeats a single row."""
    if not like.is_contiguous():
        return None
    if op is aten.repeat.default and not args[0].requires_grad:
        sizes = zip(reversed(args[0].shape), reversed(like.shape), strict=False)
        return args[0].expand(like.shape) if all(size in (1, wanted) for size, wanted in sizes) else None
    if not is_constant(op):
        return None
    named = named_arguments(op, tuple(args), dict(kwargs))
    device = named.get("device") or named.get("self", torch.empty(0)).device
    return torch.full((), named.get("fill_value", "ones" in op.name()), dtype=like.dtype, device=device).expand_as(like)


def divisible_form(op: OpOverload, args: Any) -> tuple[OpOverload, Any]:
    """The same call without boolean indices, and without indices for the rows that it writes to, if that can be."""
    if op in (aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor):
        return _rows_filled(*args) or (op, args)
    if op is aten.index_put_.default:
        return _as_a_fill(*args) or _as_a_scatter(*args) or (op, _with_positions(*args))
    return op, _with_positions(*args) if op is aten.index.Tensor else args


def _rows_filled(target: Tensor, dim: int, index: Tensor, value: Any) -> tuple[OpOverload, Any] | None:
    if not -target.ndim <= dim < target.ndim or dim % target.ndim == target.ndim - 1 or index.ndim > 1:
        return None
    size = target.shape[dim]
    if not _are_positions(index) or index.device != target.device or not are_within(index, -size, size):
        return None
    mask = index.new_zeros(size, dtype=torch.bool).index_fill_(0, index, True)
    return _filled(target, mask, dim % target.ndim, value)


def _as_a_fill(
    target: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> tuple[OpOverload, Any] | None:
    *skipped, last = indices
    if accumulate or value.ndim or value.dtype != target.dtype or last is None or any(x is not None for x in skipped):
        return None
    if _is_mask(last):
        return _filled(target, last, len(skipped), value) if _fits(last, target, len(skipped)) else None
    return _rows_filled(target, len(skipped), last, value)


def _filled(target: Tensor, mask: Tensor, first: int, value: Any) -> tuple[OpOverload, Any]:
    op = aten.masked_fill_.Tensor if isinstance(value, Tensor) else aten.masked_fill_.Scalar
    return op, (target, mask[(..., *[None] * (target.ndim - first - mask.ndim))], value)


def _as_a_scatter(
    target: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False
) -> tuple[OpOverload, Any] | None:
    """`target[arange(len(target)), labels] = value`."""
    if (target.ndim, len(indices)) != (2, 2) or value.requires_grad or value.dtype != target.dtype:
        return None
    if not all(_are_positions(x) and x.shape == target.shape[:1] for x in indices) or type(value) is not Tensor:
        return None
    rows, columns = indices
    if value.shape not in ((), rows.shape) or not torch.equal(rows, torch.arange(len(rows), device=rows.device)):
        return None
    if not are_within(columns, 0, target.shape[1]):
        return None
    columns, values = (each.to(target.device).expand(rows.shape)[:, None] for each in (columns, value))
    return aten.scatter_add_.default if accumulate else aten.scatter_.src, (target, 1, columns, values)


def _with_positions(target: Tensor, indices: Sequence[Any], *others: Any) -> tuple[Any, ...]:
    """No meta kernel knows what a mask does to shapes. One of single elements stays, since it cannot be sharded."""
    positions: list[Tensor | None] = []
    for each in indices:
        if not _is_mask(each):
            positions.append(each)
        elif type(each) is Tensor and _fits(each, target, len(positions)) and len(positions) + each.ndim < target.ndim:
            positions += each.nonzero().unbind(1)
        else:
            return target, indices, *others
    return target, positions, *others


def _are_positions(index: Tensor | None) -> bool:
    return type(index) is Tensor and index.dtype is torch.int64


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool


def _fits(mask: Tensor, target: Tensor, first: int) -> bool:
    return mask.ndim > 0 and mask.shape == target.shape[first : first + mask.ndim]
