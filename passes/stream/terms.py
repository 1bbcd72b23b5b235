"""Finding the terms: which ops belong to one mini-batch alone, whatever the spelling of their sum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy, is_plain_add
from lowtide.graph.ops import Family, info
from lowtide.graph.simplify import escaping

aten = torch.ops.aten

# Marks an op that has to wait for the end of forward: it depends on several terms, or on a tangent.
LATE = -1


def joins(graph: Graph) -> list[list[Value]]:
    """Possible lists of terms: the operands of each sum or concatenation near the results, the longest list first."""
    pending = [*escaping(graph), *(value for op in graph.ops if op.writes for value in op.operands)]
    near: set[Op] = set()
    while pending:
        if (op := graph.producer.get(pending.pop())) and op not in near and not is_heavy(op):
            near.add(op)
            pending += op.operands
    ops = sorted(near, key=graph.position.__getitem__)
    lists = [list(op.operands) for op in ops if op.name in ("cat", "stack")]
    lists += [addends(graph, op) for op in ops if is_last_addition(graph, op)]
    return sorted((values for values in lists if len(values) > 1), key=len, reverse=True)


def is_last_addition(graph: Graph, op: Op) -> bool:
    return is_plain_add(op) and not _is_partial_sum(graph, op.result)


def addends(graph: Graph, addition: Op) -> list[Value]:
    found, pending = [], list(addition.args)
    while pending:
        value = pending.pop()
        if _is_partial_sum(graph, value):
            pending += graph.producer[value].args
        else:
            found.append(value)
    return found


def _is_partial_sum(graph: Graph, value: Value) -> bool:
    maker, users = graph.producer.get(value), graph.users[value]
    if maker is None or len(users) != 1 or not is_plain_add(maker) or not is_plain_add(users[0]):
        return False
    return len(users[0].operands) == 2 and value not in graph.returned


class Terms:
    """Assigns ops to terms. `ends` are the values that are summed.

    `term` maps an op to its term's number, or to LATE. An op that depends on no term has no entry.
    """

    def __init__(self, graph: Graph, ends: Sequence[Value]) -> None:
        self.graph = graph
        self.term: dict[Op, int] = {}
        self.waiting: dict[Op, int] = {}  # ops that belong to one term, but also read something late
        leads_to = reach(graph, {graph.producer[x]: 1 << bit for bit, x in enumerate(ends) if x in graph.producer})
        groups = _groups([mask for op, mask in leads_to.items() if is_heavy(op)], len(ends))
        for op in graph.ops:
            mask = leads_to.get(op, 0)
            group = groups[mask.bit_length() - 1]
            self._assign(op, group.bit_length() if mask and mask | group == group else None)

    def of(self, value: Value) -> int | None:
        return self.term.get(self.graph.producer.get(value))  # type: ignore[arg-type]

    @cached_property
    def members(self) -> dict[int, list[Op]]:
        """Each term's ops, with the terms in the order in which they start."""
        members: dict[int, list[Op]] = {}
        for op, term in self.term.items():
            if term != LATE and not op.is_view:
                members.setdefault(term, []).append(op)
        return members

    def _assign(self, op: Op, own: int | None) -> None:
        read = {term for term in map(self.of, _data(op)) if term is not None}
        terms = read - {LATE} | (set() if own is None else {own})
        if op.target is CUT or op.writes or LATE in read or len(terms) > 1:
            self.term[op] = LATE
            if LATE in read and len(terms) == 1 and op.target is not CUT:
                self.waiting[op] = terms.pop()
        elif terms:
            self.term[op] = terms.pop()


def reach(graph: Graph, marks: dict[Op, int]) -> dict[Op, int]:
    """For each op, the union of the bits that mark it or anything computed from it."""
    masks = dict(marks)
    for op in reversed(graph.ops):
        if mask := masks.get(op):
            for value in _data(op):
                if maker := graph.producer.get(value):
                    masks[maker] = masks.get(maker, 0) | mask
    return masks


def _groups(masks: Sequence[int], count: int) -> list[int]:
    """For each end, a bit mask of the ends in its term. Ends that share a matmul, like two losses of a batch, merge."""
    groups = [1 << bit for bit in range(count)]
    for mask in dict.fromkeys(masks):
        if 1 < mask.bit_count() <= count // 2:
            merged = 0
            for bit in _bits(mask):
                merged |= groups[bit]
            for bit in _bits(merged):
                groups[bit] = merged
    return groups


def _bits(mask: int) -> Iterator[int]:
    return (bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def _data(op: Op) -> Sequence[Value]:
    """The operands that `op`'s result depends on.

    That leaves out BatchNorm's running statistics in training. They pass from term to term, but do not couple them.
    """
    if info(op).family is not Family.BATCH_NORM or not op.named.get("training", op.named.get("train")):
        return op.operands
    return [x for x in op.operands if x is not op.named.get("running_mean") and x is not op.named.get("running_var")]
