"""Writes each elementwise result over an operand that is not needed afterwards.

A buffer is free at its last read if this graph made it and nobody else can see it. An input that the graph is about to
overwrite is free too, for the chain of ops that computes its new contents. The final copy is then dropped.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from lowtide.compat.schemas import OpOverload, in_place_variant, out_variant
from lowtide.graph.checks import is_check
from lowtide.graph.intrinsics import CUT, ROWS, Loop
from lowtide.graph.ir import Graph, Op, Value, substitute
from lowtide.graph.kinds import is_pointwise
from lowtide.graph.ownership import Ownership
from lowtide.graph.simplify import escaping
from lowtide.proposals import Candidate, Context, Proposal, summary

aten = torch.ops.aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


def reuse(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    rewrite = reusing_buffers if context.options.executor == "aten" else _rescaling_in_place
    graph, changed = rewrite(candidate.graph)
    if changed:
        yield Proposal(graph, [summary("reuse", [(f"{op.name} writes over its operand", op.origin) for op in changed])])


def reusing_buffers(graph: Graph) -> tuple[Graph, list[Op]]:
    """The rewritten graph, and the ops that no longer allocate."""
    buffers = _Buffers(graph)
    chosen: dict[Op, Value] = {}
    renamed: dict[Value, Value] = {}
    replacements: dict[Op, list[Op]] = {}
    for copy in graph.ops:
        if copy.target is aten.copy_.default and (chain := buffers.chain_into(copy, taken=chosen)):
            chosen.update(zip(chain, [copy.args[0], *(op.result for op in chain)], strict=False))
            renamed[copy.result], replacements[copy] = copy.args[1], []
    delivered = set(renamed.values())  # these now live in an input
    for op in graph.ops:
        if op not in chosen and (free := [x for x in buffers.dying_at(op) if graph.root(x) not in delivered]):
            chosen[op] = free[0]
    replacements |= {op: _writing_to(op, buffer) for op, buffer in chosen.items()}
    changed = list(chosen)
    for op in (
        op for op in graph.ops if isinstance(op.target, Loop) and op.target.symbol == ROWS
    ):  # others are planned already
        body, inside = reusing_buffers(op.target.body)
        if inside:
            replacements[op] = [op.but(target=replace(op.target, body=body))]
            changed += inside
    ops = [op.reading(renamed) for op in graph.replacing(replacements).ops]
    return graph.but(ops=ops, outputs=substitute(graph.outputs, renamed)), changed


def _rescaling_in_place(graph: Graph) -> tuple[Graph, list[Op]]:
    """Scale accumulators in place with an ATen call, which is not worth a generated kernel.

    That is all that generated code needs from this pass, since Inductor reuses its own buffers.
    """
    buffers, replacements = _Buffers(graph), {}
    for op in (op for op in graph.ops if op.name == "mul"):
        for buffer in buffers.dying_at(op):
            maker = graph.producer[graph.base(buffer)]
            is_accumulated = isinstance(maker.target, Loop) or bool(maker.writes)
            if is_accumulated and all(operand is buffer or operand.numel == 1 for operand in op.operands):
                replacements[op] = _writing_to(op, buffer)
    return graph.replacing(replacements), list(replacements)


class _Buffers:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.ownership = graph, Ownership(graph)
        self.visible = set(map(graph.root, escaping(graph)))
        self.cut = next((index for index, op in enumerate(graph.ops) if op.target is CUT), -1)
        self.checks = [index for index, op in enumerate(graph.ops) if is_check(op)]
        # For each root, the positions of the ops that touch it, and of those that write it.
        self.uses: dict[Value, list[int]] = defaultdict(list)
        self.writes: dict[Value, list[int]] = defaultdict(list)
        for index, op in enumerate(graph.ops):
            for root in () if op.is_view else dict.fromkeys(map(graph.root, op.operands)):
                self.uses[root].append(index)
            for root in map(graph.root, op.writes):
                self.writes[root].append(index)

    def dying_at(self, op: Op) -> list[Value]:
        """The operands that `op` could put its result in."""
        return [value for value in op.operands if self.ownership.can_overwrite(value, op) and self._fits(op, value)]

    def chain_into(self, copy: Op, taken: dict[Op, Value]) -> list[Op]:
        """The longest chain of ops that can compute `copy`'s source directly in its destination, in order."""
        graph, (target, source) = self.graph, copy.args[:2]
        root, end = graph.root(target), graph.position[copy]
        if source not in graph.producer or source in self.visible or source in graph.written:
            return []
        # The source will live in the target, so it must be read before the target's next write. The cut counts as a
        # write, because the caller may change the target there.
        ends = [index for index in (*self.writes[root], self.cut) if index > end]
        if ends and self.uses[source][-1] >= min(ends):
            return []
        defined = graph.position[graph.producer[base]] if (base := graph.base(target)) in graph.producer else -1
        earliest = max([defined, *(index for index in (self.cut, *self.checks) if index < end)])

        def longest(last: Op) -> list[Op]:
            at = graph.position[last]
            still_read = bisect_right(self.uses[root], at) < bisect_left(self.uses[root], end)
            if last in taken or at <= earliest or still_read or not self._fits(last, target):
                return []
            reads_target = any(graph.root(operand) is root for operand in last.operands)
            links = [] if reads_target else [value for value in self.dying_at(last) if value not in graph.written]
            chains = [chain for value in links if (chain := longest(graph.producer[value]))]
            return [*min(chains, key=lambda chain: graph.position[chain[0]], default=[]), last]

        return longest(graph.producer[source])

    def _fits(self, op: Op, buffer: Value) -> bool:
        """Whether `op` can put its result in `buffer`. It may read each element only just before it writes that one."""
        if not (isinstance(op.target, OpOverload) and is_pointwise(op) and len(op.results) == 1):
            return False
        result, root = op.result, self.graph.root
        if (buffer.shape, buffer.dtype, buffer.device) != (result.shape, result.dtype, result.device):
            return False
        if result.numel == 1 or not (buffer.has_strides(result.stride) and buffer.is_dense(self.graph.sizes)):
            return False
        overlapping = any(other is not buffer and root(other) is root(buffer) for other in op.operands)
        return not overlapping and bool(_writing_to(op, buffer))


def _writing_to(op: Op, buffer: Value) -> list[Op]:
    """`op` with its result in `buffer`, or nothing if ATen has no such form of it."""
    swaps = op.target in _COMMUTATIVE and op.args[1] is buffer and op.named.get("alpha", 1) == 1
    args = op.args[::-1] if swaps else op.args
    if args[0] is buffer and (variant := in_place_variant(op.target)):
        return [op.but(target=variant, args=args)]
    if found := out_variant(op.target):
        return [op.but(target=found[0], kwargs={**op.kwargs, found[1]: buffer})]
    return []
