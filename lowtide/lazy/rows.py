"""A call that reads some rows of a head's result needs only those rows of the head's input.

Without this, the last token's scores would cost a whole run of the head, and a loop over samples one run for each.
A row is a vector along the last dimension. Rows are numbered in the order of the dimensions before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import named_arguments, tree_map
from lowtide.compat.schemas import functional_variant
from lowtide.graph.domains import are_within, index_ranges
from lowtide.graph.ops import Kind, info_of
from lowtide.graph.sizes import memory_order
from lowtide.lazy.calls import STRICT_VIEWS, Call, Copies, Ref, Source, called, needed_by, real, writes_to
from lowtide.lazy.edits import edit_of, edited
from lowtide.lazy.footprints import footprint_of, places_of_rows, row_count
from lowtide.target.kernels import THIN_ROWS

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)


class _NeedsAllRows(Exception):
    pass


def with_fewer_rows(wanted: Sequence[Call], device: torch.device, *, differentiates: bool) -> list[Call]:
    """Calls with the same results as `wanted`. They may have other strides."""
    copies, picker = Copies(), _Picker(device, differentiates)
    for call in needed_by(wanted):
        if picked := picker.lookup(call):
            copies.made[call] = _called(aten.clone.default, (picked,), {}, call).call  # it may be written to
        elif call.is_view and call not in wanted:
            copies.add(call)
        else:
            read = call.operands[1:] if call.is_write else call.operands
            copies.add(call, {ref: found for ref in read if (found := picker.view(ref, call.after))})
    return [copies.made[call] for call in wanted]


class _Picker:
    """Its methods give the same values from only the rows that they need, or None."""

    def __init__(self, device: torch.device, differentiates: bool) -> None:
        self._rows = partial(_Rows, device, differentiates)
        self._known: dict[tuple[Any, ...], Ref | None] = {}

    def lookup(self, call: Call) -> Ref | None:
        if _picks_rows(call):
            return self._rows().all_of(Ref(call, 0, call.is_differentiable), ())
        return self._rows().elements(call) if _picks_elements(call) else None

    def view(self, ref: Ref, after: Sequence[Call]) -> Ref | None:
        if not ref.call.is_view or isinstance(ref.base.call, Source):
            return None
        if (footprint := footprint_of(ref)) and footprint.is_few:
            key = _key(ref, None, after)
            if key not in self._known:
                self._known[key] = self._rows().all_of(ref, after)
            if picked := self._known[key]:
                return picked
        # A view that was made before a write may have got its gradient from that write.
        if not (inner := self.view(replace(ref.call.operands[0], requires_grad=ref.requires_grad), after)):
            return None
        op = aten.reshape.default if ref.call.op in STRICT_VIEWS else ref.call.op
        args = inner, *ref.call.args[1:]
        return replace(ref, call=replace(ref.call, op=op, args=args, is_differentiable=ref.requires_grad))


def _picks_rows(call: Call) -> bool:
    if not _is_lookup(call):
        return False
    table = call.operands[0]
    if call.op is aten.index.Tensor:
        return len(call.args[1]) < table.like.ndim
    return table.like.ndim > 1 and not _is_last(call.args[1], table.like)


def _picks_elements(call: Call) -> bool:
    """As in `scores[rows, labels]`. Each element will take a row, so there must be no more of them than rows."""
    if not _is_lookup(call) or call.op is not aten.index.Tensor or not call.results[0].is_contiguous():
        return False
    table, *indices = call.operands
    return 1 < table.like.ndim == len(indices) and 0 < call.results[0].numel() <= row_count(table.like)


def _is_lookup(call: Call) -> bool:
    """Whether it reads a recorded tensor at real indices. A bad one is left for the kernel to refuse."""
    if call.op not in (aten.index.Tensor, aten.index_select.default):
        return False
    table, *indices = call.operands
    if isinstance(table.base.call, Source) or not all(isinstance(each.call, Source) for each in indices):
        return False
    args = tree_map(real, call.args[1:])
    ranges = index_ranges(call.op, named_arguments(call.op, (table.like, *args), {}))
    return len(ranges) == len(indices) and all(are_within(each.indices, each.start, each.stop) for each in ranges)


class _Rows:
    """`numbers` are on the host. `after` are the latest writes that the reader of `ref` sees."""

    def __init__(self, device: torch.device, differentiates: bool) -> None:
        self._device, self._differentiates = device, differentiates
        self._known: dict[tuple[Any, ...], Ref] = {}

    def all_of(self, ref: Ref, after: Sequence[Call]) -> Ref | None:
        """`ref` from its own rows alone. Its dimensions keep their order in memory, which later views rely on."""
        like = ref.like
        order = [dim for dim in memory_order(like.stride()) if dim != like.ndim - 1]
        if not like.ndim or not like.numel() or any(like.stride(dim) < like.stride(-1) for dim in order):
            return None
        try:
            rows = self._of(ref, _numbers_of(like).permute(order).reshape(-1), after)
        except (_NeedsAllRows, RecursionError):
            return None
        order.append(like.ndim - 1)
        rows = called(aten.reshape.default, (rows, [like.shape[dim] for dim in order]), {}, None, ref.requires_grad)
        if order == sorted(order):
            return rows
        return _called(aten.permute.default, (rows, [order.index(dim) for dim in range(like.ndim)]), {}, rows.call)

    def elements(self, call: Call) -> Ref | None:
        table, shape = call.operands[0], list(call.results[0].shape)
        *rows, columns = (real(ref).cpu().long().expand(shape).flatten() for ref in call.args[1])
        try:
            matrix = self._of(table, _numbers_of(table.like)[tuple(rows)], call.after)
        except (_NeedsAllRows, RecursionError):
            return None
        index = Source((columns % table.like.shape[-1])[:, None].to(self._device), 0).ref
        return _called(aten.view.default, (_called(aten.gather.default, (matrix, 1, index), {}, call), shape), {}, call)

    def _of(self, ref: Ref, numbers: Tensor, after: Sequence[Call]) -> Ref:
        """A matrix with these rows of `ref`."""
        key = _key(ref, numbers, after)
        if key not in self._known:
            if isinstance(ref.base.call, Source):
                self._known[key] = self._of_a_source(ref, numbers)
            elif ref.call.is_view:
                self._known[key] = self._of_a_view(ref, numbers, after)
            else:
                rows = self._computed(ref.call, numbers)
                self._known[key] = self._written(ref, rows, numbers, writes_to(ref, after))
        return replace(self._known[key], requires_grad=ref.requires_grad)

    def _of_a_source(self, ref: Ref, numbers: Tensor) -> Ref:
        matrix = _called(aten.reshape.default, (ref, [row_count(ref.like), ref.like.shape[-1]]), {}, ref.call)
        return _called(aten.index_select.default, (matrix, 0, Source(numbers.to(self._device), 0).ref), {}, ref.call)

    def _of_a_view(self, ref: Ref, numbers: Tensor, after: Sequence[Call]) -> Ref:
        view, base, footprint = ref.like, ref.base, footprint_of(ref)
        if not footprint or view.ndim - 1 in footprint.across or any(view.shape[d] > 1 for d in footprint.within[:-1]):
            raise _NeedsAllRows
        in_order, by_place = places_of_rows(base.like, footprint.width).flatten().sort()
        places = places_of_rows(view, footprint.width).flatten()[numbers]
        numbers = by_place[torch.searchsorted(in_order, places)]
        # The view says whether a gradient goes through it, as none does through `detach`.
        rows = self._of(Ref(base.call, base.index, ref.requires_grad), numbers, after)
        if view.shape[-1] == footprint.width:
            return rows
        start, step = footprint.first_column, view.stride(-1) or 1
        columns = start, start + (view.shape[-1] - 1) * step + 1, step
        return called(aten.slice.Tensor, (rows, 1, *columns), {}, ref.call.line, ref.requires_grad)

    def _computed(self, call: Call, numbers: Tensor) -> Ref:
        if len(call.results) != 1:
            raise _NeedsAllRows
        if call.op in _PRODUCTS:
            return self._product(call, numbers)
        if _picks_rows(call):
            return self._looked_up(call, numbers)
        pads_each_row = call.op is aten.constant_pad_nd.default and len(call.args[1]) == 2
        if info_of(call.op).kind is Kind.POINTWISE or pads_each_row:
            kwargs = {name: each for name, each in call.kwargs.items() if name != "memory_format"}
            args, kwargs = self._along((call.args, kwargs), call.results[0], numbers, call.after)
            return _called(call.op, args, kwargs, call)
        return self._along_the_last_dimension(call, numbers)

    def _product(self, call: Call, numbers: Tensor) -> Ref:
        *others, weight = call.args
        padded = numbers[torch.arange(max(len(numbers), THIN_ROWS), device="cpu") % len(numbers)]
        args = *self._along(others, call.results[0], padded, call.after), _whole(weight, call.after)
        rows = _called(call.op, args, call.kwargs, call)
        return _called(aten.slice.Tensor, (rows, 0, 0, len(numbers)), {}, call) if len(numbers) < THIN_ROWS else rows

    def _looked_up(self, call: Call, numbers: Tensor) -> Ref:
        table, *others = call.args
        others = tree_map(lambda x: real(x).cpu() if isinstance(x, Ref) else x, others)
        if call.op is aten.index_select.default:
            others[0] %= table.like.ndim
        rows = self._of(table, call.op(_numbers_of(table.like), *others).reshape(-1)[numbers], call.after)
        return _called(aten.alias.default, (rows,), {}, call)

    def _along_the_last_dimension(self, call: Call, numbers: Tensor) -> Ref:
        """Such as a softmax, a `cat` or a scatter."""
        named, result = named_arguments(call.op, tuple(call.args), dict(call.kwargs)), call.results[0]
        if result.ndim < 2 or not _is_last(named.get("dim"), result) or not info_of(call.op).can_wait:
            raise _NeedsAllRows
        if any(ref.like.ndim > 1 and ref.like.shape[:-1] != result.shape[:-1] for ref in call.operands):
            raise _NeedsAllRows
        if call.operands[0].like.ndim != result.ndim:
            raise _NeedsAllRows
        named = self._along(named | {"dim": 1}, result, numbers, call.after)
        kwargs = {name: named.pop(name) for name in call.kwargs}
        return _called(call.op, list(named.values()), kwargs, call)

    def _written(self, base: Ref, rows: Ref, numbers: Tensor, writes: Sequence[Call]) -> Ref:
        """`rows` of `base`, after `writes`."""
        edits = {write: edit_of(write, differentiates=self._differentiates) for write in writes}
        for are_edits, run in groupby(writes, lambda write: edits[write] is not None):
            if are_edits:
                places = places_of_rows(base.like, base.like.shape[-1]).flatten()[numbers]
                rows = edited(rows, places, [edit for write in run if (edit := edits[write])], self._device)
                continue
            for write in run:
                rows = self._overwritten(rows, numbers, write)
        return rows

    def _overwritten(self, rows: Ref, numbers: Tensor, write: Call) -> Ref:
        """`rows` after a write to all of their memory, which is computed as the op that does not write."""
        target, base, op = write.operands[0], write.operands[0].base.like, functional_variant(write.op)
        if op is None or not (target.like.is_contiguous() and base.is_contiguous()) or target.like.dtype != base.dtype:
            raise _NeedsAllRows
        if (row_count(target.like), target.like.shape[-1:]) != (row_count(base), base.shape[-1:]):
            raise _NeedsAllRows
        self._known[_key(target, numbers, write.after)] = rows
        rows = self._computed(replace(write, op=op, results=[target.like]), numbers)
        if rows.like.dtype == base.dtype:
            return rows
        return _called(aten._to_copy.default, (rows,), {"dtype": base.dtype}, write)

    def _along(self, operands: Any, result: Tensor, numbers: Tensor, after: Sequence[Call]) -> Any:
        """The rows of each operand that broadcast to these rows of `result`."""

        def rows_of(operand: Any) -> Any:
            if not isinstance(operand, Ref):
                return operand
            if operand.like.ndim < 2:
                return _whole(operand, after)
            if operand.like.shape[:-1] == result.shape[:-1]:
                return self._of(operand, numbers, after)
            return self._of(operand, _numbers_of(operand.like).expand(result.shape[:-1]).reshape(-1)[numbers], after)

        if result.ndim < 2:
            raise _NeedsAllRows
        return tree_map(rows_of, operands)


def _key(ref: Ref, numbers: Tensor | None, after: Sequence[Call]) -> tuple[Any, ...]:
    return ref.call, ref.index, ref.requires_grad, numbers, *writes_to(ref, after)


def _whole(ref: Ref, after: Sequence[Call]) -> Ref:
    """The new calls come after every recorded write, so they cannot read a memory as it was between two."""
    if writes_to(ref, after):
        raise _NeedsAllRows
    return ref


def _called(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], instead_of: Call) -> Ref:
    return called(op, args, kwargs, instead_of.line, instead_of.is_differentiable)


def _numbers_of(like: Tensor) -> Tensor:
    return torch.arange(row_count(like), device="cpu").view(like.shape[:-1])


def _is_last(dim: Any, like: Tensor) -> bool:
    return dim in (-1, like.ndim - 1)
