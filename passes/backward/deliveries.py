"""A backward that hands each gradient over as soon as it is finished, for whoever waits for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from lowtide.graph.intrinsics import DELIVER, Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy
from lowtide.graph.order import dependences, topological
from lowtide.policy import policy


def order_of_arrival(traced: Graph) -> list[int]:
    """The positions of the inputs that get a gradient, from the last that forward reads to the first.

    That is eager's order. It depends on no size and no plan, so all ranks have the same.
    """
    first_read = {value: index for index, op in reversed(list(enumerate(traced.ops))) for value in op.operands}
    trained = [at for at, gradient in enumerate(traced.outputs[: len(traced.inputs)]) if isinstance(gradient, Value)]
    return sorted(trained, key=lambda at: -first_read.get(traced.inputs[at], len(traced.ops)))


def delivering(backward: Graph, traced: Graph) -> Graph:
    """The gradients that it delivers on the way are None among its outputs.

    A hook may update a weight and overwrite its gradient, so a delivery follows the last use of both.
    """
    outputs, needs = list(backward.outputs), dependences(backward)
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in (op for op in backward.ops if not op.is_view):
        for value in (*op.operands, *op.values):
            users[backward.root(value)].append(op)
    order = [at for at in order_of_arrival(traced) if isinstance(outputs[at], Value)]
    # Each delivery ends a generated segment, so a small gradient goes with the next large one.
    large = min(policy().delivered_bytes, max((backward.nbytes(outputs[at]) for at in order), default=0) // 2)
    after: dict[int, list[Op]] = defaultdict(list)
    due, earlier, ready = list[int](), list[Op](), -1
    for at in order:
        due.append(at)
        earlier += (*users[backward.root(outputs[at])], *users[traced.inputs[at]])
        if backward.nbytes(outputs[at]) >= large:
            gradients = tuple(outputs[each] for each in due)
            ready = max(ready, _last_main_op(backward, earlier, needs, gradients))
            delivery = Op(DELIVER, gradients, {"positions": due}, ())
            needs[delivery] = [*earlier, *(backward.producer[x] for x in gradients if x in backward.producer)]
            after[ready].append(delivery)
            for each in due:
                outputs[each] = None
            due, earlier = [], []
    wish = [*after[-1], *(each for index, op in enumerate(backward.ops) for each in (op, *after[index]))]
    position = {op: index for index, op in enumerate(needs)}
    return backward.but(ops=topological(wish, needs, position), outputs=outputs)


def _last_main_op(graph: Graph, ops: Sequence[Op], needs: dict[Op, list[Op]], gradients: Sequence[Value]) -> int:
    """Where `ops` can all have run. Those that only sum, scale or cast a gradient may move up, from the plan's end."""
    sizes, last, seen, pending = {1, *(each.numel for each in gradients)}, -1, set(), list(ops)
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        is_light = not (is_heavy(op) or op.is_ordered or isinstance(op.target, Loop))
        if op.is_view or (is_light and (op.writes or all(value.numel in sizes for value in op.values))):
            pending += needs[op]
        else:
            last = max(last, graph.position[op])
    return last
