"""The ops of one transfer, and the places in a graph where they can go."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from lowtide.graph.intrinsics import CUT, Loop, Turn
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import is_heavy
from lowtide.graph.transfers import NEW_HOME, START_IN, START_OUT, WAIT_IN, WAIT_OUT
from lowtide.policy import policy
from lowtide.target.segments import is_generated


def new_home(tensor: Value, like: Value, *, lasts: bool) -> Op:
    return call(NEW_HOME, tensor, lasts=lasts, result=like.like(name=f"home_{tensor}", device=torch.device("cpu")))


def move_out(tensor: Value, home: Value, filled: Value) -> tuple[Op, Op]:
    """The start and the wait. `filled` stands for `home` after them."""
    start = call(START_OUT, home, tensor, result=filled.like())
    return start, call(WAIT_OUT, start.result, tensor, result=filled)


def move_in(home: Value, tensor: Value) -> tuple[Op, Op]:
    """The start, and the wait that defines `tensor`."""
    start = call(START_IN, home, tensor.device, result=tensor.like())
    return start, call(WAIT_IN, start.result, home, result=tensor)


def is_work(op: Op) -> bool:
    """Whether it takes long enough to hide a transfer."""
    return is_heavy(op) or isinstance(op.target, Loop)


def ends_forward(op: Op) -> bool:
    return op.target is CUT or isinstance(op.target, Turn)


def bytes_moved_together(graph: Graph, values: Collection[Value]) -> float:
    """How many bytes of these inputs, or of their gradients, may be on the device at once: a layer's, or a share."""
    layers = (sum(graph.nbytes(x) for x in stack.counterparts if x in values) for stack in graph.stacks)
    return max([policy().visit_share * sum(map(graph.nbytes, values)), *layers])


def at_edges(ops: Sequence[Op], wanted: Iterable[tuple[int, int]], most: float, executor: str) -> Iterator[int]:
    """For each position and its bytes, in ascending order, the start of its segment, or an earlier one's position.

    A transfer inside a segment would make Inductor store what it could have fused. `most` bytes share a position.
    """
    edge, nbytes, last = 0, 0, 0
    for at, size in wanted:
        breaks = (end + 1 for end in reversed(range(last, at)) if not is_in_a_segment(ops[end], executor))
        if (start := next(breaks, None)) is not None:
            edge, nbytes = start, 0
        elif nbytes and size and nbytes + size > most:
            edge, nbytes = at, 0
        nbytes, last = nbytes + size, at
        yield edge


def is_in_a_segment(op: Op, executor: str) -> bool:
    """A start or a wait among such ops would divide their kernels."""
    return op.is_view or (executor == "inductor" and is_generated(op))
