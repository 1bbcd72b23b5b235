"""Marks the rows that a loop need not run.

Such a row has a weight of zero, which makes all its gradients zero, and its other results are masked after the loop. A
row with a NaN or an infinity among its operands always runs, because zero times that is not zero.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from lowtide.graph.intrinsics import GATHERED_SHARE, ROWS, Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import allocates, is_heavy, is_zeros
from lowtide.graph.linear import is_linear
from lowtide.graph.order import ordered
from lowtide.graph.sizes import same_size
from lowtide.passes.loops.additions import ADDS_PRODUCTS
from lowtide.passes.loops.body import shard_of
from lowtide.passes.loops.skip.needs import Needs, masks_something
from lowtide.proposals import Candidate, Context, Proposal, summary


def skip_rows(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    loops = [op for op in graph.ops if isinstance(op.target, Loop) and _takes_any_rows(op.target)]
    replacements = {op: ops for op in loops if (ops := _skipping(graph, op, context))}
    if replacements:
        sites = [("a loop skips the rows that are ignored or have a weight of 0", op.origin) for op in replacements]
        yield Proposal(ordered(graph.replacing(replacements)), [summary("skip_rows", sites)])


def _takes_any_rows(loop: Loop) -> bool:
    """Whether its rows are worth skipping, and need not be neighbours. A lookup counts from a shard's first."""
    looks_up = any(op.name == "select" and op.args[0].shape == (ROWS,) for op in loop.body.ops)
    is_plain = loop.symbol == ROWS and not (loop.is_batch or loop.done or looks_up) and loop.skipped is None
    return is_plain and any(map(is_heavy, loop.body.ops)) and _has_room_for_copies(loop.body)


def _has_room_for_copies(body: Graph) -> bool:
    made = (value for op in body.ops if allocates(op) for value in op.values)
    widest = max((body.nbytes(value) for value in made if ROWS in value.shape), default=0)
    return GATHERED_SHARE * (widest + sum(body.nbytes(value) for value in body.inputs if ROWS in value.shape)) <= widest


def _skipping(graph: Graph, op: Op, context: Context) -> list[Op] | None:
    loop = op.target
    cut = {at: value for at, value in enumerate(op.args) if loop.dims[at] is not None}
    weights = [at for at, x in cut.items() if same_size(x.numel, loop.extent) and masks_something(graph, x)]
    if (unproven := _Zeros(graph, op, weights).results_left()) is None:
        return None
    for at in list(weights):  # keep only those that the proof needs
        if _Zeros(graph, op, rest := [other for other in weights if other != at]).results_left() == unproven:
            weights = rest
    builder = context.builder(op.origin)
    needs = Needs(graph, op, builder)
    needed = [needs.of(value) if same_size(value.numel, loop.extent) else None for value in unproven]
    if None in needed or not (weights or needed):
        return None
    floats = [(x, loop.dims[at]) for at, x in cut.items() if x.is_floating and at not in weights]
    skipped = builder.trace(_skipped, [*(op.args[at] for at in weights), *needed], floats)
    at = len(op.args)
    body = loop.body.but(inputs=(*loop.body.inputs[:at], shard_of(skipped, 0), *loop.body.inputs[at:]))
    marked = replace(loop, body=body, dims=(*loop.dims, 0), skipped=at)
    # Left to ATen, so that they neither join a segment nor make one.
    return [*(each.but(interpreted=True) for each in builder.ops), op.but(target=marked, args=(*op.args, skipped))]


def _skipped(reasons: list[Tensor], floats: list[tuple[Tensor, int]]) -> Tensor:
    others = [(x, [each for each in range(x.dim()) if each != dim]) for x, dim in floats]
    finite = [(x.sum(dims) if dims else x) * 0 == 0 for x, dims in others]
    return reduce(torch.logical_and, [*(x.reshape(-1) == 0 for x in reasons), *finite])


class _Zeros:
    """What is zero in a row whose `weights`, given by their positions among the loop's operands, are zero."""

    def __init__(self, graph: Graph, op: Op, weights: Collection[int]) -> None:
        self.op, self.body = op, op.target.body
        self.zeros = {self.body.inputs[at] for at, x in enumerate(op.args) if at in weights or is_zeros(graph, x)}
        for each in self.body.ops:
            if self._gives_zeros(each):
                self.zeros.update(each.values)

    def results_left(self) -> list[Value] | None:
        """The loop's results whose rows may not be zero. None if a row may add something to a sum."""
        body, left = self.body, []
        targets = dict(
            zip(body.inputs[len(self.op.args) :], zip(self.op.values, self.op.target.results, strict=True), strict=True)
        )
        for write in (op for op in body.ops if op.writes):
            result, kind = targets.get(body.root(write.writes[0]), (None, None))
            if result and kind and kind.dim is not None:
                left += [] if write.name == "copy_" and write.args[1] in self.zeros else [result]
            elif not self._adds_zeros(write):
                return None
        return left

    def _adds_zeros(self, write: Op) -> bool:
        if write.target in ADDS_PRODUCTS:
            return not self.zeros.isdisjoint(write.args[1:])
        added = self.body.producer.get(write.args[1]) if write.name == "copy_" else None
        return (
            added is not None and added.name == "add" and added.args[0] is write.args[0] and added.args[1] in self.zeros
        )

    def _gives_zeros(self, op: Op) -> bool:
        if self.zeros.isdisjoint(op.operands):
            return False
        if op.name == "where" and op.args[0] in self.zeros:
            return op.args[2] in self.zeros or is_zeros(self.body, op.args[2])
        return op.is_view or is_linear(self.body, op, self.zeros.__contains__)
