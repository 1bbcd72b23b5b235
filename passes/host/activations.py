"""Keeps what forward saves for backward on the host, for `offload="activations"`.

A tensor starts to leave as soon as it is made, and is waited for after forward's last read of it. It comes back for
backward's first read.
"""

from __future__ import annotations

from collections import defaultdict

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import passed_along
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import allocates, is_eviction
from lowtide.graph.layers.ports import Enter, Port
from lowtide.graph.layers.runs import bytes_in_all_layers, copies
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.graph.views import views_for
from lowtide.passes.host.moves import ends_forward, is_in_a_segment, is_work, move_in, move_out, new_home
from lowtide.passes.recompute.cut import needed_later
from lowtide.policy import policy
from lowtide.target.devices import target_of
from lowtide.target.machines import machine_for


def worth_moving(graph: Graph, estimate: Estimate, *, only_inputs: bool) -> list[Value]:
    """Every layer's input, and then the earliest other tensors, as many as the link can carry during forward."""
    if (boundary := _boundary(graph)) == len(graph.ops):
        return []
    ports = (value for op in graph.ops if isinstance(op.target, Port) for value in op.operands)
    state = (op.result for op in graph.ops if is_eviction(op))
    staying = {*map(graph.root, (*escaping(graph), *ports)), *graph.written, *state, *graph.hosting.inputs}
    has_accelerator = any(not target_of(value.device).is_cpu for value in graph.inputs)

    def can_move(value: Value) -> bool:
        is_on_the_host = has_accelerator and target_of(value.device).is_cpu
        is_large = graph.nbytes(value) >= policy().smallest_stashed
        return is_large and not is_on_the_host and value not in staying and value.is_dense(graph.sizes)

    first_work = next((at for at, op in enumerate(graph.ops) if at > boundary and is_work(op)), len(graph.ops))
    read_at_once = {graph.base(value) for op in graph.ops[boundary : first_work + 1] for value in op.operands}
    seconds = sum(time for op, time in zip(estimate.ops, estimate.times, strict=True) if graph.position[op] < boundary)
    read_later = {graph.base(value) for op in graph.ops[boundary + 1 :] for value in op.operands}
    chosen = [x for x in dict.fromkeys(passed_along(graph).values()) if x in read_later and can_move(x)]
    for value in sorted(needed_later(graph, boundary), key=lambda value: graph.position[graph.producer[value]]):
        maker = graph.producer[value]
        if allocates(maker) and can_move(value) and (value not in read_at_once or copies(graph, maker) > 1):
            needed = bytes_in_all_layers(graph, value) / machine_for(value.device).link
            if (needed <= seconds and not only_inputs) or isinstance(maker.target, Enter):
                chosen.append(value)
                seconds -= needed
    return chosen


def with_activations_moved(graph: Graph, saved: list[Value], executor: str) -> Graph:
    boundary = _boundary(graph)
    made = {value: graph.position[graph.producer[value]] if value in graph.producer else -1 for value in saved}
    stops = {boundary, *(at + 1 for at in made.values())}  # where a segment ends once the transfers are there
    readers: dict[Value, list[int]] = defaultdict(list)
    for at, op in enumerate(graph.ops):
        for value in () if op.is_view else map(graph.base, op.operands):
            readers[value].append(at)
    before: dict[int, list[Op]] = defaultdict(list)  # by the position of the op that they precede
    back = {value: value.like() for value in saved}
    for value in saved:
        home = new_home(value, value, lasts=False)
        start, wait = move_out(value, home.result, home.result.like())
        before[made[value] + 1] += [home, start]
        end = 1 + max([made[value], *(at for at in readers[value] if at < boundary)])
        while end not in stops and is_in_a_segment(graph.ops[end], executor):
            end += 1
        before[end].append(wait)
        before[min(at for at in readers[value] if at > boundary)] += move_in(wait.result, back[value])
    ops: list[Op] = []
    for at, op in enumerate(graph.ops):
        ops += before[at]
        if at > boundary and not op.is_view:
            moved = tuple(value for value in op.operands if graph.base(value) in made)
            ops += (view.copied(back) for view in views_for(graph, moved, set(back)))
            op = op.reading(back)
        ops.append(op)
    return without_dead_code(graph.but(ops=ops))


def _boundary(graph: Graph) -> int:
    return next((at for at, op in enumerate(graph.ops) if ends_forward(op)), len(graph.ops))
