"""Divides each transfer of offloaded state into a start and an end, so that it overlaps with computation.

    x = fetch(home)          ->   x = arrive(start(home), home)    each fetch starts one update early
    copy_(home, evict(y))    ->   store(home, y)                   a last op waits for all the stores

A tensor's *home* is its memory on the host. An accelerator keeps `y` until `depart(y, home)`, one update later, so that
the memory model sees how long it lives.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch

from lowtide.graph.intrinsics import ARRIVE, DRAIN, EVICT, FETCH, STORE, Transfer, is_fence
from lowtide.graph.ir import Graph, Op, call
from lowtide.graph.kinds import is_eviction, is_fetch
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite
from lowtide.target.devices import target_of
from lowtide.units import size_text

aten = torch.ops.aten

_DEPART = Transfer("depart")


def offload(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    if leaving := [op for op in graph.ops if is_eviction(op)]:
        nbytes = sum(graph.nbytes(op.result) for op in leaving)
        graph = _overlapped(without_dead_code(graph.but(ops=[new for op in graph.ops for new in _lowered(graph, op)])))
        stored = [op for op in graph.ops if op.target is STORE]
        devices = dict.fromkeys(op.args[1].device for op in stored)
        drains = [Op(DRAIN, (device,), {}, ()) for device in devices]
        detail = f"keeps {size_text(nbytes)} of state on the host between updates"
        yield Proposal(
            graph.but(ops=[*_with_departures(graph), *drains]), [Rewrite("offload", detail, leaving[0].origin.source)]
        )


def _lowered(graph: Graph, op: Op) -> list[Op]:
    if is_fetch(op):
        start = call(FETCH, *op.args, result=op.result.like())
        return [start, call(ARRIVE, start.result, op.args[0], result=op.result)]
    if is_eviction(op):
        return [op.but(target=EVICT)]
    if op.target is aten.copy_.default and (source := graph.producer.get(op.args[1])) and is_eviction(source):
        return [op.but(target=STORE, args=(op.args[0], source.args[0]))]
    return [op]


def _overlapped(graph: Graph) -> Graph:
    """Start each update's fetches when the previous update's have arrived, and its stores when its own ops are done."""
    wish: list[Op] = []
    leaving: list[Op] = []
    arriving: list[list[Op]] = [[]]  # one list for each update
    for op in graph.ops:
        if op.target is ARRIVE:
            arriving[-1].append(op)
        elif is_fence(op) and arriving[-1]:
            arriving.append([])
    ahead = {this[0]: after for this, after in pairwise(arriving)}
    for op in graph.ops:
        if op.target in (STORE, EVICT):
            leaving.append(op)
            continue
        wish += [graph.producer[each.args[0]] for each in ahead.get(op, ())]
        wish.append(op)
        if is_fence(op):
            wish += leaving
            leaving.clear()
    return ordered(graph, [*wish, *leaving])


def _with_departures(graph: Graph) -> Iterator[Op]:
    """Wait for each update's stores, and so free their tensors, just before the next update's stores begin."""
    under_way: list[Op] = []
    for previous, op in pairwise([None, *graph.ops]):
        assert op
        if op.target is STORE and not (previous and previous.target is STORE):
            yield from under_way
            under_way.clear()
        yield op
        if op.target is STORE and not target_of(op.args[1].device).is_cpu:
            under_way.append(Op(_DEPART, (op.args[1], op.result), {}, ()))
    yield from under_way
