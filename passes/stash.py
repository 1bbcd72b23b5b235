"""Keeps what forward saves for backward on the host, for `offload="activations"`.

home = stash(x)          as soon as x is made; the copy overlaps the ops that read x
home = stashed(home, x)  after the last of those; x is freed
y = fetch(home)          one stretch of backward early
y = arrive(y, home)      before backward's first read
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import ARRIVE, CUT, FETCH, STASH, STASHED, Loop, Turn, is_fence, passed_along
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import allocates, is_heavy
from lowtide.graph.layers.ports import Enter, Port
from lowtide.graph.layers.runs import bytes_in_all_layers, copies
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.graph.views import views_for
from lowtide.passes.recompute.cut import needed_later
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Rewrite
from lowtide.target.machines import machine_for
from lowtide.target.segments import is_generated
from lowtide.units import size_text


def stash(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    boundary = next((at for at, op in enumerate(graph.ops) if op.target is CUT or isinstance(op.target, Turn)), None)
    if boundary is None or not context.options.offloads("activations"):
        return
    if saved := _worth_moving(graph, boundary, candidate.estimate):
        nbytes = sum(bytes_in_all_layers(graph, value) for value in saved)
        detail = f"keeps {size_text(nbytes)} of activations on the host until backward"
        yield Proposal(_with_transfers(graph, boundary, saved), [Rewrite("offload", detail, saved[0].origin.source)])


def _worth_moving(graph: Graph, boundary: int, estimate: Estimate) -> list[Value]:
    """Every layer's input, and then the earliest other tensors, as many as the link can carry during forward."""
    ports = (value for op in graph.ops if isinstance(op.target, Port) for value in op.operands)
    staying = {*map(graph.root, (*escaping(graph), *ports)), *graph.written}
    first_work = next((at for at, op in enumerate(graph.ops) if at > boundary and _is_work(op)), len(graph.ops))
    read_at_once = {graph.base(value) for op in graph.ops[boundary : first_work + 1] for value in op.operands}
    seconds = sum(time for op, time in zip(estimate.ops, estimate.times, strict=True) if graph.position[op] < boundary)
    read_later = {graph.base(value) for op in graph.ops[boundary + 1 :] for value in op.operands}
    inputs = [value for value in dict.fromkeys(passed_along(graph).values()) if value in read_later - staying]
    chosen = [x for x in inputs if x.is_dense(graph.sizes) and graph.nbytes(x) >= policy().smallest_stashed]
    for value in sorted(needed_later(graph, boundary), key=lambda value: graph.position[graph.producer[value]]):
        maker, nbytes = graph.producer[value], graph.nbytes(value)
        can_move = allocates(maker) and value not in staying and value.is_dense(graph.sizes)
        if can_move and nbytes >= policy().smallest_stashed and (value not in read_at_once or copies(graph, maker) > 1):
            needed = bytes_in_all_layers(graph, value) / machine_for(value.device).link
            if needed <= seconds or isinstance(maker.target, Enter):
                chosen.append(value)
                seconds -= needed
    return chosen


def _with_transfers(graph: Graph, boundary: int, saved: list[Value]) -> Graph:
    before: dict[int, list[Op]] = defaultdict(list)  # by the position of the op that they precede
    starts = {value: graph.position[graph.producer[value]] + 1 if value in graph.producer else 0 for value in saved}
    readers: dict[Value, list[int]] = defaultdict(list)
    for at, op in enumerate(graph.ops):
        for value in () if op.is_view else map(graph.base, op.operands):
            readers[value].append(at)
    back: dict[Value, Value] = {}
    for value, start in starts.items():
        leaving = call(STASH, value, result=value.like(name=f"home_{value}", device=torch.device("cpu")))
        left = call(STASHED, leaving.result, value, result=leaving.result.like())
        coming = call(FETCH, left.result, value.device, result=value.like())
        back[value] = value.like()
        before[start].append(leaving)
        last = max([start - 1, *(at for at in readers[value] if at < boundary)])
        before[_pause_after(graph, last, start, boundary, set(starts.values()))].append(left)
        first = min(at for at in readers[value] if at > boundary)
        before[first] += [coming, call(ARRIVE, coming.result, left.result, result=back[value])]
    ops: list[Op] = []
    for at, op in enumerate(graph.ops):
        ops += before[at]
        if at > boundary and not op.is_view:
            moved = tuple(value for value in op.operands if graph.base(value) in starts)
            ops += (view.copied(back) for view in views_for(graph, moved, set(back)))
            op = op.reading(back)
        ops.append(op)
    return without_dead_code(graph.but(ops=ops))


def _pause_after(graph: Graph, last: int, start: int, boundary: int, stashes: set[int]) -> int:
    """Where to wait for a copy that began at `start`: past `last`, at the layer's end or where another copy begins."""
    has_overlapped = any(map(_is_work, graph.ops[start : last + 1]))
    for at in range(last + 1, boundary):
        op = graph.ops[at]
        if isinstance(op.target, Port) or (has_overlapped and (at in stashes or is_fence(op))):
            return at
        has_overlapped = has_overlapped or _is_work(op)
    return boundary


def _is_work(op: Op) -> bool:
    return is_heavy(op) or isinstance(op.target, Loop)


def with_fetches_early(graph: Graph, estimate: Estimate) -> Graph:
    """Start each fetch its own time ahead, between two segments. The layers must be written out."""
    fetches = [op for op in graph.ops if op.target is FETCH and op.args[0] in graph.producer]
    if not fetches:
        return graph
    times = dict(zip(estimate.ops, estimate.times, strict=True))
    starting: dict[int, list[Op]] = defaultdict(list)
    for fetch in fetches:
        at, ahead = graph.position[fetch], graph.nbytes(fetch.result) / machine_for(fetch.result.device).link
        while (op := graph.ops[at - 1]).target is not CUT and not isinstance(op.target, Turn):
            if ahead <= 0 and not is_generated(op):
                break
            at, ahead = at - 1, ahead - (times.get(op, 0) if _is_work(op) else 0)
        starting[at].append(fetch)
    moved = set(fetches)
    return graph.but(ops=[x for at, op in enumerate(graph.ops) for x in (*starting[at], *[op] * (op not in moved))])
