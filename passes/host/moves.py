"""The ops of one transfer, and the places in a graph where they can go."""

from __future__ import annotations

import torch

from lowtide.graph.intrinsics import CUT, Loop, Turn
from lowtide.graph.ir import Op, Value, call
from lowtide.graph.kinds import is_heavy
from lowtide.graph.transfers import NEW_HOME, START_IN, START_OUT, WAIT_IN, WAIT_OUT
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


def is_in_a_segment(op: Op, executor: str) -> bool:
    """A start or a wait among such ops would divide their kernels."""
    return op.is_view or (executor == "inductor" and is_generated(op))
