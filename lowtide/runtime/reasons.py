"""Why a tensor is still there at a plan's peak."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.graph.intrinsics import CUT, Loop, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.passes.loops.wide.obstacles import why_never_split
from lowtide.remarks import Refusal

OF_A_SHARD = "it belongs to one shard, and smaller shards were not worth their time"


def why_whole(graph: Graph, tensor: Value, refusals: Sequence[Refusal]) -> str:
    """What binds it comes first. If nothing does, the search has weighed it against time."""
    maker, readers = graph.producer[tensor], _readers(graph, tensor)
    if maker.target is CUT:
        return "it is the gradient that autograd hands to backward"
    if any(op.target is CUT for op in readers) or tensor in map(graph.root, graph.returned):
        return "it is a result: an output or a gradient"
    if isinstance(loop := maker.target, Loop) and loop.results[maker.values.index(tensor)].dim is None:
        return "a loop's shards are combined in it"
    refused = (each.reason for each in refusals if tensor.describe(graph.sizes) in each.reason)
    if reason := next(filter(None, (*refused, *map(why_never_split, (maker, *readers)))), ""):
        return reason
    if isinstance(maker.target, Loop):
        return "a loop fills it, and a larger loop was not worth its time"
    if any(isinstance(op.target, Loop) for op in readers):
        return "a loop reads it, and a larger loop was not worth its time"
    if (cut := cut_of(graph)) and readers and graph.position[maker] < graph.position[cut] < graph.position[readers[-1]]:
        return "backward reads it, and computing it again was not worth the time"
    return "splitting it was not worth the time"


def _readers(graph: Graph, tensor: Value) -> list[Op]:
    """In the graph's order, through whatever view."""
    found, pending = set[Op](), [tensor]
    while pending:
        for op in graph.users[pending.pop()]:
            pending += [value for value in op.values if graph.root(value) is tensor]
            found.update(() if op.is_view else [op])
    return sorted(found, key=graph.position.__getitem__)
