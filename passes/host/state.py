"""Turns the ops `fetch` and `evict`, which capture puts around offloaded optimizer state, into transfers.

x = fetch(home)          ->   a transfer in
copy_(home, evict(x))    ->   a transfer out
home = evict(x)          ->   a transfer out, to a new home
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.graph.intrinsics import is_fence
from lowtide.graph.ir import Graph, Op
from lowtide.graph.kinds import is_eviction, is_fetch
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.host.moves import move_in, move_out, new_home

aten = torch.ops.aten


def with_state_moved(graph: Graph) -> Graph:
    """An update's transfers out start when all its ops are done, so that they do not divide its kernel."""
    fetches = {op: move_in(op.args[0], op.result) for op in graph.ops if is_fetch(op)}
    stores = {op: moves for op in graph.ops if (moves := _store(graph, op))}
    graph = without_dead_code(graph.replacing({**fetches, **stores}))
    leaving = {op for moves in stores.values() for op in moves}
    wish: list[Op] = []
    delayed: list[Op] = []
    for op in graph.ops:
        if is_fence(op):
            wish += delayed
            delayed.clear()
        (delayed if op in leaving else wish).append(op)
    return ordered(graph, [*wish, *delayed])


def _store(graph: Graph, op: Op) -> Sequence[Op]:
    if is_eviction(op):
        home = new_home(op.args[0], op.result, lasts=True)
        return home, *move_out(op.args[0], home.result, op.result)
    if op.target is aten.copy_.default and (source := graph.producer.get(op.args[1])) and is_eviction(source):
        return move_out(source.args[0], op.args[0], op.result)
    return ()
