"""The prefetcher. It pulls each transfer's start and wait apart, so that the device works while the tensor moves.

A transfer in starts earlier, and a transfer out is waited for later. One is the other's mirror image, so both are the
same walk, in opposite directions. The end that stays is the *anchor*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import is_fence
from lowtide.graph.ir import Graph, Op
from lowtide.graph.transfers import START_IN, device_of, home_of, overwritten_by, source_of, starts_in, waits_for
from lowtide.passes.host.moves import ends_forward, is_in_a_segment, is_work
from lowtide.target.devices import target_of
from lowtide.target.machines import machine_for


def with_transfers_overlapped(graph: Graph, estimate: Estimate, executor: str) -> Graph:
    """Returns `graph` itself if it has no transfers. Its layers must be written out."""
    if not starts_in(graph):
        return graph
    early, late = {}, {}
    for wait in waits_for(graph, graph.ops):
        start = graph.producer[wait.args[0]]
        if start.target is START_IN:
            early[start] = wait
        elif not target_of(device_of(start)).is_cpu:  # a CPU has finished the copy when its start returns
            late[wait] = start
    walk = _Walk(graph, dict(zip(estimate.ops, estimate.times, strict=True)), executor)
    ops = walk.moved(graph.ops[::-1], early)[::-1]
    return graph.but(ops=walk.moved(ops, late))


class _Walk:
    def __init__(self, graph: Graph, times: Mapping[Op, float], executor: str) -> None:
        self.graph, self.times, self.executor = graph, times, executor

    def moved(self, ops: Sequence[Op], anchors: Mapping[Op, Op]) -> list[Op]:
        """`ops`, with each key of `anchors` as far along as it should go."""
        position = {op: at for at, op in enumerate(ops)}
        before: dict[int, list[Op]] = defaultdict(list)
        for mover in sorted(anchors, key=position.__getitem__):
            before[self._destination(ops, position[anchors[mover]], position[mover])].append(mover)
        moved: list[Op] = []
        for at, op in enumerate(ops):
            moved += before[at]
            if op not in anchors:
                moved.append(op)
        return moved + before[len(ops)]

    def _destination(self, ops: Sequence[Op], anchor: int, mover: int) -> int:
        """The first place, from the mover's own, with enough work before it to hide the transfer."""
        transfer = ops[mover]
        seconds = self.graph.nbytes(transfer.result) / machine_for(device_of(transfer)).link
        seconds -= sum(map(self._work, ops[anchor:mover]))
        reach = _reach(ops, mover, ops[anchor])
        for at in range(mover + 1, reach):
            op = ops[at]
            divides_kernels = is_in_a_segment(op, self.executor) and at > mover + 1
            if (seconds <= 0 and not divides_kernels) or self._blocks(op, transfer):
                return at
            seconds -= self._work(op)
        return reach

    def _work(self, op: Op) -> float:
        return self.times.get(op, 0.0) if is_work(op) else 0.0

    def _blocks(self, op: Op, transfer: Op) -> bool:
        """Whether `op` must stay on its side of `transfer`."""
        root = self.graph.root
        shares_home = root(home_of(transfer)) in map(root, (*op.operands, *op.values))
        return ends_forward(op) or shares_home or root(source_of(transfer)) in map(root, overwritten_by(op))


def _reach(ops: Sequence[Op], mover: int, anchor: Op) -> int:
    """The end of the next stretch between fences that has a transfer in the same direction.

    A slow link then costs time and not memory: the device holds the tensors of at most two layers, or two updates.
    """
    has_left = has_met = False
    for at in range(mover, len(ops)):
        if is_fence(ops[at]) and has_met:
            return at
        has_left = has_left or is_fence(ops[at])
        has_met = has_met or (has_left and ops[at].target is anchor.target)
    return len(ops)
