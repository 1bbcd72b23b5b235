"""Adds a term straight into its accumulator, without a temporary of the accumulator's size.

    total + a @ b                         =  total.addmm_(a, b)
    total + scatter(zeros, rows, values)  =  total.index_put_(rows, values, accumulate=True)

The rule is `accumulate`. The second form is the gradient of an embedding that is tied to a head.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import PART
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, PRODUCTS, RESHAPES, is_low_precision, is_plain_add, is_zeros
from lowtide.graph.ownership import Ownership
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.stages import register_pass

aten = torch.ops.aten

_PERMUTES = (aten.permute.default, aten.t.default, aten.transpose.int)
_SCATTERS = (aten.index_put.default, aten._unsafe_index_put.default)
_MASKED_SCATTER = aten._unsafe_masked_index_put_accumulate.default


@register_pass(group="late")
def accumulate(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    # In a loop over parts, the accumulators are inputs, but count as working memory all the same.
    sums = sum(map(graph.nbytes, graph.written.intersection(graph.inputs))) if PART in graph.sizes else 0
    smallest = policy().accumulate_worthwhile * (candidate.estimate.working + sums)
    adds = [op for op in graph.ops if _is_addition(op) and graph.nbytes(op.result) > smallest]
    sites = _Sites(graph, context)
    replacements = {op: ops for op in adds if (ops := sites.rewritten(op))}
    if replacements:
        details = [
            (f"a term is added into {op.result.describe(graph.sizes)} in place", op.origin) for op in replacements
        ]
        yield Proposal(without_dead_code(graph.replacing(replacements)), [summary("accumulate", details)])


def _is_addition(op: Op) -> bool:
    return is_plain_add(op.but(target=aten.add.Tensor) if op.target is aten.add_.Tensor else op)


class _Sites:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        self.ownership, self.escaping = Ownership(graph), set(escaping(graph))

    def rewritten(self, add: Op) -> list[Op] | None:
        graph = self.graph
        total, term = add.args
        if not add.writes:  # the one that is made later is the term, so that the accumulator exists by then
            total, term = sorted(add.args, key=lambda x: graph.position.get(graph.producer.get(graph.base(x)), -1))  # type: ignore[arg-type]
            if not self.ownership.can_overwrite(total, add) or not total.has_strides(add.result.stride):
                return None
        steps = self._private_chain(term) or []
        maker = steps.pop() if steps else None
        if maker is None or total is term or any(graph.root(value) in graph.written for value in maker.operands):
            return None
        builder = self.context.builder(maker.origin)
        if maker.target in PRODUCTS:
            updated = _add_product(builder, total, term, maker, steps)
        else:
            updated = self._add_rows(builder, total, maker) if all(op.target in CASTS for op in steps) else None
        if updated is None:
            return None
        builder.emit(aten.alias.default, updated, result=add.result)
        return builder.ops

    def _private_chain(self, value: Value) -> list[Op] | None:
        """The views and casts that lead to `value`, latest first, and then its maker, if nothing else reads them."""
        op = self.graph.producer.get(value)
        if op is None or len(self.graph.users[value]) != 1 or value in self.escaping or value in self.graph.written:
            return None
        if op.target in RESHAPES or op.target in _PERMUTES or op.target in CASTS:
            earlier = self._private_chain(op.args[0])
            return [op, *earlier] if earlier else None
        return [op]

    def _add_rows(self, builder: Builder, total: Value, maker: Op) -> Value | None:
        mask, skipped = None, -1
        if maker.target is aten.embedding_dense_backward.default and not maker.named["scale_grad_by_freq"]:
            values, indices, skipped = maker.args[0], [maker.args[1]], maker.named["padding_idx"]
        elif maker.target in _SCATTERS and maker.named["accumulate"] and is_zeros(self.graph, maker.args[0]):
            _, indices, values = maker.args[:3]
        elif maker.target is _MASKED_SCATTER and is_zeros(self.graph, maker.args[0]):
            _, mask, indices, values = maker.args
        else:
            return None
        rows, *others = indices
        if others or rows is None or rows.dtype is torch.bool or values.shape != (*rows.shape, *total.shape[1:]):
            return None
        if total.rank != 2 or 2 * self.graph.nbytes(values) > self.graph.nbytes(maker.result):
            return None
        if mask is not None and mask.shape != (*rows.shape, 1):
            return None
        return builder.trace(_scatter_rows, total, rows, values, mask, skipped, is_low_precision(total))


def _add_product(builder: Builder, total: Value, term: Value, product: Op, views: list[Op]) -> Value | None:
    reshapes = any(op.target in RESHAPES for op in views)
    if any(op.target in CASTS for op in views) or (reshapes and not total.has_strides(term.stride)):
        return None

    def seen_as(value: Value) -> Value:
        return value.like() if total.has_strides(term.stride) else value.like(stride=value.stride[::-1])

    target = total
    for op in views:
        target = builder.emit(*_inverse(op, target), result=seen_as(op.args[0]))
    in_place = aten.addmm_.default if product.target is aten.mm.default else aten.baddbmm_.default
    target = builder.emit(in_place, target, *product.args, result=target.like())
    for op in reversed(views):
        target = builder.emit(op.target, target, *op.args[1:], result=seen_as(op.result))
    return target


def _inverse(view: Op, value: Value) -> tuple[object, ...]:
    if view.target in RESHAPES:
        return aten.view.default, value, list(view.args[0].shape)
    if view.target is aten.permute.default:
        order = [dim % value.rank for dim in view.args[1]]
        return aten.permute.default, value, [order.index(dim) for dim in range(value.rank)]
    return view.target, value, *view.args[1:]


def _scatter_rows(
    total: Tensor, rows: Tensor, values: Tensor, mask: Tensor | None, skipped: int, rounds: bool
) -> Tensor:
    if mask is not None:  # a masked-out index may be out of range
        rows, values = torch.where(mask.squeeze(-1), rows, 0), torch.where(mask, values, 0)
    rows, values = rows.reshape(-1).long(), values.reshape(-1, total.shape[1])
    if skipped >= 0:
        values = torch.where((rows == skipped).unsqueeze(1), 0, values)
    if rounds:  # sum the values of each row in float32, at one of its occurrences, so that the row is rounded once
        occurrences = torch.arange(rows.shape[0], device=rows.device)
        chosen = rows.new_zeros(total.shape[0]).index_put([rows], occurrences)[rows]
        values = torch.zeros_like(values, dtype=torch.float32).index_put([chosen], values.float(), accumulate=True)
    return total.index_put_([rows], values.to(total.dtype), accumulate=True)
