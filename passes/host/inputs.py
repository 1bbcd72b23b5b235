"""Brings each input that lives on the host to the device for a *visit*: a run of its uses that lie close together.

A visit that writes to the tensor ends by sending it back.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from lowtide.graph.intrinsics import CUT, SETTLE, OnDemand, is_fence
from lowtide.graph.ir import Graph, Op, Value, call, substitute
from lowtide.graph.layers.ports import Enter, Leave, Pick, Port
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.transfers import LEND, OnHost, Transfer
from lowtide.graph.views import views_for
from lowtide.passes.host.moves import at_edges, bytes_moved_together, ends_forward, move_in, move_out
from lowtide.policy import policy

aten = torch.ops.aten

# A weight also stays while this many times its own bytes come in, as its state does during its update.
_STATE = 3


@dataclass(eq=False)
class _Visit:
    """`clock` is the bytes that had come in at its latest use."""

    home: Value
    clock: int
    ops: list[Op] = field(default_factory=list)
    writes: bool = False


def with_inputs_moved(graph: Graph, executor: str) -> Graph:
    """Returns `graph` itself if no op reads a hosted input where it lies."""
    if not (hosted := _hosted_in(graph)):
        return graph
    graph = _with_loans(graph, hosted)
    most = bytes_moved_together(graph, set(graph.hosting.inputs))
    if not (visits := _visits(graph, hosted, most)):
        return graph
    before, after = defaultdict[Op, list[Op]](list), defaultdict[Op, list[Op]](list)
    changed, returned = dict[Op, Op](), dict[Value, Value]()
    # An update's tensors come in together, whatever their bytes, or its kernel could not work in place.
    updates = {visit: _end_of_kernel(graph, visit) for visit in visits if visit.writes}
    joins = {later for earlier, later in pairwise(visits) if later.writes and updates.get(earlier) is updates[later]}
    firsts = [(graph.position[each.ops[0]], 0 if each in joins else graph.nbytes(each.home)) for each in visits]
    for visit, edge in zip(visits, at_edges(graph.ops, firsts, most, executor), strict=True):
        names = {visit.home: (guest := visit.home.like())}
        before[graph.ops[edge]] += move_in(visit.home, guest)
        for op in visit.ops:
            viewed = tuple(value for value in op.operands if graph.base(value) is visit.home)
            before[op] += [view.copied(names) for view in views_for(graph, viewed, set(names))]
            changed[op] = changed.get(op, op).reading(names)
        if visit.writes:
            settled = call(SETTLE, guest, result=guest.like())
            after[updates[visit]] += settled, *move_out(settled.result, visit.home, visit.home.like())
            returned |= {x: visit.home for x in graph.returned if graph.root(x) is visit.home and x is graph.base(x)}
    ops = [each for op in graph.ops for each in (*before.get(op, ()), changed.get(op, op), *after.get(op, ()))]
    return ordered(without_dead_code(graph.but(ops=ops, outputs=substitute(graph.outputs, returned))))


def _hosted_in(graph: Graph) -> set[Value]:
    """A folded body treats all layers as it must treat any of them."""
    hosted = set(graph.hosting.inputs)
    if not hosted:
        return hosted
    for stack in graph.stacks:
        hosted.update(x for x, each in stack.counterparts.items() if x not in graph.producer and hosted & set(each))
    picks = (op for op in graph.ops if isinstance(op.target, Pick) and op.result.is_dense(graph.sizes))
    return hosted | {op.result for op in picks if not hosted.isdisjoint(map(graph.base, op.operands))}


def _with_loans(graph: Graph, hosted: set[Value]) -> Graph:
    """An output on demand needs no copy of a weight on the device."""
    clones = (op for op in graph.ops if op.target is aten.clone.default and graph.base(op.args[0]) in hosted)
    held = [op for op in clones if all(isinstance(user.target, OnDemand) for user in graph.users[op.result])]
    loans = {op: [call(LEND, op.args[0], result=op.result)] for op in held if graph.users[op.result]}
    return graph.replacing(loans) if loans else graph


def _visits(graph: Graph, hosted: set[Value], patience: float) -> list[_Visit]:
    """An input stays for its next use if at most `patience` bytes of others come in meanwhile."""
    visits, clock = list[_Visit](), 0
    present: dict[Value, _Visit] = {}
    for op in graph.ops:
        if ends_forward(op) or isinstance(op.target, (Enter, Leave)):
            present = {home: visit for home, visit in present.items() if visit.writes and op.target is not CUT}
        if op.is_view or op.target is CUT or isinstance(op.target, (Transfer, OnHost)) or hosted & set(op.values):
            continue
        for home in filter(hosted.__contains__, dict.fromkeys(map(graph.root, op.operands))):
            visit = present.get(home)
            if visit is None or (not visit.writes and clock - visit.clock > max(patience, _STATE * graph.nbytes(home))):
                if not any(graph.base(value) is home for value in op.operands):
                    continue  # it reads what an earlier visit wrote, which is still on the device
                clock += graph.nbytes(home)
                visits.append(visit := _Visit(home, clock))
                present[home] = visit
            visit.clock, visit.writes = clock, visit.writes or home in map(graph.root, op.writes)
            visit.ops.append(op)
    return visits


def _end_of_kernel(graph: Graph, visit: _Visit) -> Op:
    """The visit's last write, or the end of the update that it is part of, whose kernel a transfer would divide."""
    at = graph.position[next(op for op in reversed(visit.ops) if visit.home in map(graph.root, op.writes))]
    following = enumerate(graph.ops[at + 1 : at + 1 + policy().longest_update], at)
    ends = (last for last, op in following if is_fence(op) or op.is_ordered or isinstance(op.target, Port))
    return graph.ops[next(ends, at)]
