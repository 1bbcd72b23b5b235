"""A Python loop that does the same to every row of a large tensor becomes one set of ops on all rows.

roll_rows:  stack([f(row) for row in x])  =  vmap(f)(x)

The loop saved no memory, since `x` existed whole. Rolled up, `x` and `f` can be sharded together.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.compat.batching import can_be_vmapped, vmapped
from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value, call, map_leaves
from lowtide.graph.kinds import is_pointwise
from lowtide.graph.layers.repeats import Colours
from lowtide.graph.ops import info
from lowtide.graph.simplify import simplified
from lowtide.graph.sizes import dense_strides
from lowtide.passes.restructure.common import Rows, is_large, is_private, sums_in, taken_apart
from lowtide.proposals import Context, Proposal, summary

aten = torch.ops.aten


class _Group(NamedTuple):
    """One op for each row. An operand of the first is shared by all of them, or is the first of some `rows`."""

    ops: tuple[Op, ...]
    rows: dict[Value, Rows]

    @property
    def results(self) -> list[Rows]:
        return list(zip(*(op.values for op in self.ops), strict=True))


def roll_rows(graph: Graph, context: Context) -> Proposal | None:
    sources = taken_apart(graph)
    wide = [rows for rows, (x, _) in sources.items() if graph.base(x) in graph.producer and is_large(graph, x)]
    groups = list(_groups(graph, list(sources))) if wide else []
    group_of = {op: group for group in groups for op in group.ops}
    wide = [rows for rows in wide if _is_read_only_by(group_of, rows, graph)]
    groups = _around(wide, groups)
    stacked: dict[Rows, Value] = {}
    replacements: dict[Op, list[Op]] = {}
    for group in groups:
        builder = context.builder(group.ops[0].origin)
        given = {
            first: builder.trace(torch.movedim, *sources[rows], 0) if rows in sources else stacked.get(rows)
            for first, rows in group.rows.items()
        }
        given |= _filled_for_all_rows(graph, group, builder)
        if None not in given.values() and (results := _on_all_rows(builder, group, given)):
            stacked.update(zip(group.results, results, strict=True))
            for index, op in enumerate(group.ops):
                pairs = zip(results, op.values, strict=True)
                replacements[op] = [call(aten.select.int, whole, 0, index, result=row) for whole, row in pairs]
            replacements[min(group.ops, key=graph.position.__getitem__)][:0] = builder.ops
    if all(op.is_view for op in replacements):
        return None
    rolled = simplified(graph.replacing(replacements | dict(_put_together(graph, stacked, context))))
    wholes = [sources[rows][0] for rows in wide]
    sites = [(f"a loop over the rows of {x.describe(graph.sizes)} runs on all of them", x.origin) for x in wholes]
    return Proposal(rolled, [summary("roll_rows", sites)])


def _groups(graph: Graph, sources: Sequence[Rows]) -> Iterator[_Group]:
    """A group reads only what every one of its ops waits for anyway, so it can run when the first of them would."""
    colours, known, pending, taken = Colours(), {rows[:2]: rows for rows in sources}, deque(sources), set[Op]()
    while pending:
        rows = pending.popleft()
        calls = {(colours.of(op), op.operands): op for row in rows for op in graph.users[row]}
        for first, second in ((a, b) for a in graph.users[rows[0]] for b in graph.users[rows[1]]):
            if first in taken or first is second or colours.of(first) != colours.of(second):
                continue
            pairs = [pair for pair in zip(first.operands, second.operands, strict=True) if pair[0] is not pair[1]]
            varying = {pair[0]: known[pair] for pair in pairs if len(known.get(pair, ())) == len(rows)}
            wanted = [tuple(varying[x][at] if x in varying else x for x in first.operands) for at in range(len(rows))]
            ops = tuple(op for operands in wanted if (op := calls.get((colours.of(first), operands))))
            is_whole = len(varying) == len(pairs) and len(set(ops) - taken) == len(rows)
            if is_whole and _can_roll(first) and all(is_private(graph, op) for op in ops):
                taken.update(ops)
                yield (group := _Group(ops, varying))
                known.update({each[:2]: each for each in group.results})
                pending += group.results


def _can_roll(op: Op) -> bool:
    are_tensors = bool(op.values) and all(value.dtype for value in (*op.operands, *op.values))
    return are_tensors and not op.checkpointed and (_is_elementwise(op) or can_be_vmapped(op.target))


def _is_elementwise(op: Op) -> bool:
    return is_pointwise(op) or op.name == "checked_labels"


def _is_read_only_by(group_of: dict[Op, _Group], rows: Rows, graph: Graph) -> bool:
    readers = [group_of.get(op) for row in rows for op in graph.users[row]]
    views = {each for group in readers if group and group.ops[0].is_view for each in group.results}
    return all(readers) and all(_is_read_only_by(group_of, each, graph) for each in views)


def _filled_for_all_rows(graph: Graph, group: _Group, builder: Builder) -> dict[Value, Value]:
    """Zeros that each row scatters into are made for all rows, so that a shard can make its own."""
    filled, like = {}, group.ops[0].result
    for value in (x for x in group.ops[0].operands if x.rank and x.shape == like.shape and x not in group.rows):
        if (maker := graph.producer.get(value)) and maker.target is aten.full.default:
            shape = (len(group.ops), *value.shape)
            whole = value.like(shape=shape, stride=dense_strides(shape))
            filled[value] = builder.emit(maker.target, list(shape), *maker.args[1:], **maker.kwargs, result=whole)
    return filled


def _around(wide: Sequence[Rows], groups: Sequence[_Group]) -> list[_Group]:
    """The groups that follow from `wide`, and those that they need."""
    reached, needed, kept = set(wide), set[Rows](), []
    for group in groups:
        reached.update(() if reached.isdisjoint(group.rows.values()) else group.results)
    for group in reversed(groups):
        if not (reached.isdisjoint(group.results) and needed.isdisjoint(group.results)):
            needed.update(group.rows.values())
            kept.append(group)
    return kept[::-1]


def _on_all_rows(builder: Builder, group: _Group, given: dict[Value, Any]) -> list[Value] | None:
    """The group's results, stacked. Each row of them is laid out as the result that it stands for."""
    op, count = group.ops[0], len(group.ops)

    def one_row(*operands: Tensor, like: Op = op) -> Any:
        tensors = dict(zip(op.operands, operands, strict=True))
        args, kwargs = map_leaves((like.args, dict(like.kwargs)), lambda x: _traced(x, tensors, builder))
        results = op.target(*args, **kwargs)
        return [each for each in (results if op.unpacks else [results]) if each is not None]

    def all_rows(*operands: Tensor) -> Any:
        pairs = list(zip(op.operands, operands, strict=True))
        if _is_elementwise(op):
            return one_row(
                *(x[(slice(None), *[None] * (op.result.rank - v.rank))] if v in given else x for v, x in pairs)
            )
        if shifted := _one_dimension_later(op, count):
            return one_row(*(x if value in given else x.expand(count, *x.shape) for value, x in pairs), like=shifted)
        return vmapped(one_row, tuple(0 if value in given else None for value in op.operands), operands)

    made, stacked = builder.trace(all_rows, *(given.get(value, value) for value in op.operands)), []
    for new, row in zip(made, op.values, strict=True):
        rows = row.like(shape=(count, *row.shape), stride=(new.stride[0] if op.is_view else row.numel, *row.stride))
        fits = new.has_strides(rows.stride) if op.is_view else row.is_dense(builder.scope.sizes)
        if (new.shape, new.dtype) != (rows.shape, rows.dtype) or not fits:
            return None
        builder.define(rows, new)
        stacked.append(rows)
    return stacked


def _one_dimension_later(op: Op, count: int) -> Op | None:
    """torch's batching rules for these ops fix every size, and a plan would then serve one length only."""
    is_aligned = info(op).aligned and all(value.rank == op.result.rank > 0 for value in op.operands)
    if not is_aligned and op.name not in ("slice_backward", "select_backward"):
        return None
    sizes = {} if is_aligned else {"input_sizes": [count, *op.result.shape]}
    return op.with_arguments(dim=op.named["dim"] % op.result.rank + 1, **sizes)


def _traced(leaf: Any, tensors: dict[Value, Tensor], builder: Builder) -> Any:
    return tensors[leaf] if isinstance(leaf, Value) else builder.scope.number(leaf)


def _put_together(graph: Graph, stacked: dict[Rows, Value], context: Context) -> Iterator[tuple[Op, list[Op]]]:
    """New forms of the ops that stack, join or add up all the rows again."""

    def joined(rows: Tensor, dim: int, shape: list[int]) -> Tensor:
        return rows.movedim(0, dim).reshape(shape)

    for op in (op for op in graph.ops if op.target in (aten.stack.default, aten.cat.default)):
        if (whole := stacked.get(tuple(op.args[0]))) and whole.dtype == op.result.dtype:
            builder = context.builder(op.origin)
            new = builder.trace(joined, whole, op.named["dim"] % op.result.rank, list(op.result.shape))
            builder.define(op.result, new if is_private(graph, op) else builder.trace(torch.clone, new))
            yield op, builder.ops
    by_first = {rows[0]: rows for rows in stacked}
    for op, terms in sums_in(graph):
        rows = next((by_first[term] for term in terms if term in by_first), ())
        if rows and op.result.is_floating and all(terms.count(row) == 1 for row in rows):
            builder, others = context.builder(op.origin), [term for term in terms if term not in rows]
            builder.define(op.result, builder.trace(lambda x, more: sum(more, x.sum(0)), stacked[rows], others))
            yield op, builder.ops
