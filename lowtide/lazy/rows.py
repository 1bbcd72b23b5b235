"""A call that reads a few rows of a head's result needs only those rows of the head's input.

Without this, the last token's scores would cost a whole run of the head, and a loop over samples one run for each.
A row is a vector along the last dimension. Rows are numbered in the order of the dimensions before it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import named_arguments, tree_map
from lowtide.graph.ops import Kind, info_of
from lowtide.lazy.calls import Call, Ref, Source, needed_by
from lowtide.target.kernels import THIN_ROWS

aten = torch.ops.aten

_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_STRICT_VIEWS = (aten.view.default, aten._unsafe_view.default)


class _NeedsAllRows(Exception):
    pass


def with_fewer_rows(wanted: Sequence[Call], device: torch.device) -> list[Call]:
    """Calls with the same results as `wanted`. They may have other strides."""
    calls = needed_by(wanted)
    if any(call.is_write for call in calls):
        return list(wanted)
    rebuilt: dict[Call, Call] = {}
    narrowed: dict[tuple[Call, int], Call | None] = {}

    def operand(ref: Ref) -> Ref:
        key = ref.call, ref.index
        if key not in narrowed:
            narrowed[key] = _picking_rows(ref, device)
        if picked := narrowed[key]:
            return replace(ref, call=picked, index=0)
        return replace(ref, call=rebuilt[ref.call]) if ref.call in rebuilt else ref

    for call in calls:
        args, kwargs = tree_map(lambda x: operand(x) if isinstance(x, Ref) else x, (call.args, call.kwargs))
        if any(narrowed[ref.call, ref.index] or ref.call in rebuilt for ref in call.operands):
            op = aten.reshape.default if call.op in _STRICT_VIEWS else call.op
            rebuilt[call] = replace(call, op=op, args=args, kwargs=kwargs)
    return [rebuilt.get(call, call) for call in wanted]


def _picking_rows(ref: Ref, device: torch.device) -> Call | None:
    """A call that computes `ref` from its own rows alone, if it is a view of at most half of another's rows."""
    if not ref.call.is_view or not ref.like.numel() or 2 * ref.like.numel() > _base_of(ref).like.numel():
        return None
    if isinstance(_base_of(ref).call, Source):
        return None
    try:
        rows = _Rows(device).of(ref, torch.arange(_count(ref.like), device=device))
    except _NeedsAllRows:
        return None
    return _called(aten.reshape.default, (rows, list(ref.like.shape)), {}, ref.call).call


class _Rows:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[tuple[Call, int, Tensor], Ref] = {}

    def of(self, ref: Ref, numbers: Tensor) -> Ref:
        """A matrix with these rows of `ref`."""
        key = ref.call, ref.index, numbers
        if key not in self._known:
            self._known[key] = self._computed(ref, numbers)
        return replace(self._known[key], requires_grad=ref.requires_grad)

    def _computed(self, ref: Ref, numbers: Tensor) -> Ref:
        call, base = ref.call, _base_of(ref)
        if isinstance(base.call, Source):
            matrix = _called(aten.reshape.default, (ref, [_count(ref.like), ref.like.shape[-1]]), {}, call)
            return _called(aten.index_select.default, (matrix, 0, Source(numbers, 0).ref), {}, call)
        if call.is_view:
            # The view's own call says whether a gradient goes through it, as none does through `detach`.
            rows = self.of(base, self._in_base(ref.like, base.like)[numbers])
            return _called(aten.alias.default, (rows,), {}, call)
        if call.op in _PRODUCTS:
            return self._product(call, numbers)
        if call.op in _SOFTMAXES and _is_last(named_arguments(call.op, tuple(call.args), {})["dim"], ref.like):
            return _called(call.op, (self.of(call.args[0], numbers), 1, *call.args[2:]), {}, call)
        if info_of(call.op).kind is Kind.POINTWISE and len(call.results) == 1:
            kwargs = {name: each for name, each in call.kwargs.items() if name != "memory_format"}
            args, kwargs = tree_map(lambda x: self._along(x, ref.like, numbers), (call.args, kwargs))
            return _called(call.op, args, kwargs, call)
        raise _NeedsAllRows

    def _product(self, call: Call, numbers: Tensor) -> Ref:
        *others, weight = call.args
        padded = numbers[torch.arange(max(len(numbers), THIN_ROWS), device=self._device) % len(numbers)]
        rows = _called(call.op, (*(self._along(x, call.results[0], padded) for x in others), weight), call.kwargs, call)
        return _called(aten.slice.Tensor, (rows, 0, 0, len(numbers)), {}, call) if len(numbers) < THIN_ROWS else rows

    def _along(self, operand: Any, result: Tensor, numbers: Tensor) -> Any:
        """The rows of `operand` that broadcast to these rows of `result`."""
        if not isinstance(operand, Ref) or operand.like.ndim < 2:
            return operand
        if operand.like.shape[:-1] != result.shape[:-1]:
            own = torch.arange(_count(operand.like), device=self._device).view(operand.like.shape[:-1])
            numbers = own.expand(result.shape[:-1]).reshape(-1)[numbers]
        return self.of(operand, numbers)

    def _in_base(self, view: Tensor, base: Tensor) -> Tensor:
        """For each row of `view`, its number in `base`."""
        if not view.ndim or not base.ndim or not base.is_contiguous() or view.dtype != base.dtype:
            raise _NeedsAllRows
        width, steps = base.shape[-1], [*view.stride()[:-1], view.storage_offset()]
        if (view.shape[-1], view.stride(-1)) != (width, 1) or any(step % width for step in steps):
            raise _NeedsAllRows
        *strides, offset = (step // width for step in steps)
        return torch.arange(_count(base), device=self._device).as_strided(view.shape[:-1], strides, offset).reshape(-1)


def _called(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], instead_of: Call) -> Ref:
    likes, named = tree_map(lambda x: x.like if isinstance(x, Ref) else x, (args, kwargs))
    named = {name: each for name, each in named.items() if name != "device"}
    call = Call(op, [op(*likes, **named)], args, kwargs, (), instead_of.line, instead_of.is_differentiable)
    return Ref(call, 0, call.is_differentiable)


def _base_of(ref: Ref) -> Ref:
    while ref.call.is_view:
        ref = ref.call.operands[0]
    return ref


def _count(like: Tensor) -> int:
    return math.prod(like.shape[:-1])


def _is_last(dim: int, like: Tensor) -> bool:
    return dim in (-1, like.ndim - 1)
