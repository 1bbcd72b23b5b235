"""The host, the device and the link between them work side by side. This finds what each kernel adds to the whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lowtide.cost.timing import Time
from lowtide.graph.intrinsics import CUT, is_fence
from lowtide.graph.ir import Graph, Op
from lowtide.graph.layers.runs import copies
from lowtide.graph.transfers import device_of, is_start, starts_in
from lowtide.target.machines import machine_for


def added_seconds(graph: Graph, ops: Sequence[Op], times: Sequence[Time]) -> list[float]:
    """For one layer, if the graph's layers are folded."""
    devices = {op.result.device for op, time in zip(ops, times, strict=True) if time.device}
    seconds = _behind_the_queue(times, max((machine_for(device).longest_queue for device in devices), default=0.0))
    if starts_in(graph):
        for index, stall in list(_stalls(graph, ops, times, seconds)):
            seconds[index] += stall
    return seconds


def _behind_the_queue(times: Sequence[Time], longest_queue: float) -> list[float]:
    """The host's time costs nothing while the device still has work queued.

    A step or a loop's body runs many times over, so it starts with the queue that it leaves behind.
    """
    queued = 0.0
    for _ in range(2 if longest_queue else 1):
        seconds = []
        for host, device, apart, _linked in times:
            seconds.append(max(0.0, host - queued) + device + apart)
            queued = min(max(0.0, queued - host) + device, longest_queue)
    return seconds


def _stalls(
    graph: Graph, ops: Sequence[Op], times: Sequence[Time], seconds: Sequence[float]
) -> Iterator[tuple[int, float]]:
    """How long the device waits for the link in each stretch between fences, by the index of its last transfer.

    The prefetcher runs only on the chosen plan, so this foresees it. It hides a stretch's transfers behind the work
    since the last stretch that had any, but never across the cut. The link carries both directions at once.
    """
    # By the number of layers that an op stands for. The work before a folded body hides only one layer's transfers.
    work: dict[int, float] = defaultdict(float)
    lanes: dict[tuple[object, ...], float] = defaultdict(float)
    last = 0
    for index, op in enumerate(ops):
        work[copies(graph, op)] += seconds[index]
        if is_start(op) and (machine := machine_for(device_of(op))).is_asynchronous:
            lanes[device_of(op), op.target] += copies(graph, op) * times[index].linked / machine.link
            last = index
        ends_a_half = op.target is CUT or index == len(ops) - 1
        if lanes and (ends_a_half or is_fence(op)):
            layers = copies(graph, ops[last])
            hidden = sum(count * each for count, each in work.items() if count >= layers)
            yield last, max(0.0, max(lanes.values()) - hidden) / layers
            lanes.clear()
            work.clear()
        elif ends_a_half:
            work.clear()
