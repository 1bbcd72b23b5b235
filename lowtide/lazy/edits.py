"""Any number of in-place calls on one memory as a single op, `lowtide::edit_rows`.

A metric may write to each sample's scores in turn. Traced one by one, those writes cost the compiler far more than
their number suggests, and each batch would need code of its own. The op hides them. It is given any of the rows, with
their places in the memory, and makes the writes that fall on those. So it can be sharded like any op on rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lowtide.compat.dispatch import tree_map
from lowtide.compat.schemas import argument_names, functional_variant
from lowtide.compat.subclass import as_on_a_new_thread
from lowtide.graph.ops import Kind, info_of
from lowtide.graph.sizes import dense_strides
from lowtide.lazy.calls import Call, Copies, Ref, Source, called, needed_by, real
from lowtide.lazy.footprints import Footprint, footprint_of, places_of_rows
from lowtide.policy import policy

aten = torch.ops.aten


@dataclass(frozen=True)
class Edit:
    """A write that gives each element from that element's own old value, and from real tensors."""

    write: Call
    footprint: Footprint
    is_pointwise: bool  # or else it is indexed

    def apply(self, matrix: Tensor, places: Mapping[int, int]) -> None:
        """`places` has the rows of `matrix`, by their places in the memory."""
        covered = self.footprint.rows
        if not (present := places.keys() & covered.keys()):
            return
        rows, positions = torch.tensor([(places[each], covered[each]) for each in present], device=matrix.device).T
        matrix[rows] = (self._pointwise if self.is_pointwise else self._indexed)(matrix[rows], positions)

    def _pointwise(self, rows: Tensor, positions: Tensor) -> Tensor:
        view, across, within = self.footprint.view, self.footprint.across, self.footprint.within
        at = torch.unravel_index(positions, [view.shape[dim] for dim in across]) if across else None

        def operand(leaf: Any) -> Any:
            if not isinstance(value := real(leaf), Tensor) or not value.ndim:
                return value
            return value.expand(view.shape).permute(*across, *within)[at]

        shape, strides = [view.shape[dim] for dim in within], [view.stride(dim) for dim in within]
        target = rows.as_strided([len(rows), *shape], [self.footprint.width, *strides], self.footprint.first_column)
        others, kwargs = tree_map(operand, (self.write.args[1:], self.write.kwargs))
        self.write.op(target, *others, **kwargs)
        return rows

    def _indexed(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Its indices may name any row of its view, so it runs on all of them. Those that are absent hold garbage."""
        view, across, width = self.footprint.view, self.footprint.across, self.footprint.width
        spare = rows.new_empty(len(self.footprint.rows), width).index_copy_(0, positions, rows)
        del rows
        steps = dict(zip(across, dense_strides([*(view.shape[dim] for dim in across), width]), strict=False))
        strides = [int(steps.get(dim, view.stride(dim))) for dim in range(view.ndim)]
        others, kwargs = tree_map(real, (self.write.args[1:], self.write.kwargs))
        self.write.op(spare.as_strided(view.shape, strides, self.footprint.first_column), *others, **kwargs)
        return spare[positions]


def edit_of(write: Call, *, differentiates: bool) -> Edit | None:
    """None if the op cannot make this write. It gives no gradient to the write's other operands."""
    target, *others = write.operands
    if not all(isinstance(each.call, Source) for each in others) or not (footprint := footprint_of(target)):
        return None
    if differentiates and any(each.requires_grad for each in others):
        return None
    if write.op is aten.zero_.default or info_of(functional_variant(write.op)).kind is Kind.POINTWISE:
        return Edit(write, footprint, is_pointwise=True)
    is_indexed = not {"index", "indices"}.isdisjoint(argument_names(write.op))
    return Edit(write, footprint, is_pointwise=False) if is_indexed and footprint.is_few else None


def edited(rows: Ref, places: Tensor, edits: Sequence[Edit], device: torch.device) -> Ref:
    """A copy of `rows` with these edits. `places` has the shape of `rows` without its last dimension."""
    spare_rows = max((len(edit.footprint.rows) for edit in edits if not edit.is_pointwise), default=0)
    args = rows, _Tickets(places, edits, device).ref, [spare_rows]
    return called(EDIT_ROWS, args, {}, edits[0].write.line, rows.requires_grad)


def with_edits_merged(wanted: Sequence[Call], device: torch.device, *, differentiates: bool) -> list[Call]:
    """Calls with the same results as `wanted`, with one write for each long run of edits that nothing reads between."""
    calls = needed_by(wanted)
    if sum(call.is_write for call in calls) <= policy().traced_edits:
        return list(wanted)
    copies, waiting = Copies(), dict[tuple[Call, int], list[Edit]]()
    for call in calls:
        if call.is_write and (edit := edit_of(call, differentiates=differentiates)):
            waiting.setdefault(call.operands[0].memory, []).append(edit)
            continue
        if not call.is_view or call in wanted:
            for operand in call.operands:
                _copy_run(waiting.pop(operand.memory, []), copies, device)
        copies.add(call)
    has_merged = len(set(copies.made.values())) < len(calls)
    return [copies.made[call] if has_merged else call for call in wanted]


def _copy_run(edits: Sequence[Edit], copies: Copies, device: torch.device) -> None:
    writes = [edit.write for edit in edits]
    if len(writes) <= policy().traced_edits:
        for write in writes:
            copies.add(write)
        return
    base, line, is_differentiable = writes[0].operands[0].base, writes[0].line, writes[0].is_differentiable
    base = copies.ref(Ref(base.call, base.index, is_differentiable))
    after = [copies.made[earlier] for write in writes for earlier in write.after if earlier in copies.made]
    # The op's backward reads the rows as they were.
    old = called(aten.clone.default, (base,), {}, line, is_differentiable, after)
    new = edited(old, places_of_rows(base.like, base.like.shape[-1]), edits, device)
    copies.made |= dict.fromkeys(writes, Call(aten.copy_.default, [], (base, new), {}, after, line, is_differentiable))


class _Tickets(Source):
    """Two integers for each row: the number of this source, by which the op finds the edits, and the row's place."""

    def __init__(self, places: Tensor, edits: Sequence[Edit], device: torch.device) -> None:
        super().__init__(places[..., None].expand(*places.shape, 2).to(device, copy=True).contiguous(), 0)
        self.value[..., 0] = self.number
        self.edits = edits
        _tickets[self.number] = self


_tickets: WeakValueDictionary[int, _Tickets] = WeakValueDictionary()


def _edit_rows(rows: Tensor, tickets: Tensor, spare: list[int]) -> Tensor:
    result = rows.clone(memory_format=torch.contiguous_format)
    waiting = dict(enumerate(tickets.reshape(-1, 2).tolist()))
    while waiting:  # a row that is there twice needs a second round
        places = {place: row for row, (_, place) in waiting.items()}
        number, _ = next(iter(waiting.values()))
        for edit in _tickets[number].edits:
            edit.apply(result.view(-1, rows.shape[-1]), places)
        waiting = {row: ticket for row, ticket in waiting.items() if places[ticket[1]] != row}
    return result


def _edit_rows_backward(gradient: Tensor, rows: Tensor, tickets: Tensor, spare: list[int]) -> Tensor:
    with as_on_a_new_thread(), torch.enable_grad():
        rows = rows.detach().requires_grad_()
        (result,) = torch.autograd.grad(_edit_rows(rows, tickets, spare), rows, gradient)
    return result.clone(memory_format=torch.contiguous_format)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.spare = inputs[2]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.lowtide.edit_rows_backward(gradient, *ctx.saved_tensors, ctx.spare), None, None


def _like_the_rows(rows: Tensor, tickets: Tensor, spare: list[int]) -> Tensor:
    """The checks tell the tracer that these are one size, where it changes."""
    for size, ticketed in zip(rows.shape[:-1], tickets.shape[:-1], strict=True):
        torch._check(size == ticketed)
    return rows.new_empty(rows.shape)


# `spare` tells the memory model the rows of the largest indexed edit. In a list, a record writes it as a known size.
_ARGUMENTS = "Tensor rows, Tensor tickets, SymInt[] spare"
_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define(f"edit_rows({_ARGUMENTS}) -> Tensor")
_library.define(f"edit_rows_backward(Tensor gradient, {_ARGUMENTS}) -> Tensor")
_library.impl("edit_rows", _edit_rows, "CompositeExplicitAutograd")
_library.impl("edit_rows_backward", _edit_rows_backward, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::edit_rows", _like_the_rows, lib=_library)
torch.library.register_fake("lowtide::edit_rows_backward", lambda _, *args: _like_the_rows(*args), lib=_library)
torch.library.register_autograd("lowtide::edit_rows", _gradients, setup_context=_save, lib=_library)
EDIT_ROWS = torch.ops.lowtide.edit_rows.default
