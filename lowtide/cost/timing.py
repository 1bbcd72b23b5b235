"""The cost model: the time of each kernel, from the constants in machines.py."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from lowtide.graph.intrinsics import CUT, Constant, OnDemand
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_heavy, is_low_precision
from lowtide.graph.ops import Kind, Scratch, info
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.graph.transfers import NEW_HOME, START_OUT, WAIT_IN, Transfer, device_of
from lowtide.target.kernels import Kernel
from lowtide.target.machines import CPU, machine_for
from lowtide.target.scratch import scratch_bytes

_CACHE_SPEEDUP = 2.5
# In seconds. The driver queues about a thousand launches, and then makes the host wait.
_LONGEST_QUEUE = 0.02
_SHORTEST_KERNEL = 2e-6
_SCALAR_BYTES, _SCALAR_SECONDS = 32, 1.5e-6


class Time(NamedTuple):
    """The seconds that a kernel takes of the host, and of an accelerator.

    A loop's are `apart`: they hide nothing else, so that its rows can be changed without estimating the graph again.
    """

    host: float
    device: float
    apart: float = 0.0


class Costs:
    """What kernels cost at one choice of sizes. It remembers, since candidates share most of their ops."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.scratch = cache(lambda op: scratch_bytes(op, sizes))
        self._arithmetic = cache(lambda op: arithmetic_seconds(op, sizes))
        self._touched = cache(lambda value: touched_bytes(value, sizes))

    def time(self, kernel: Kernel, allocated: int) -> Time:
        """`allocated` is the bytes of new memory that it writes to."""
        op = kernel.op
        if op.target is CUT or isinstance(op.target, (Constant, OnDemand)) or not op.values:
            return Time(0.0, 0.0)
        if op.target is NEW_HOME or isinstance(op.target, Transfer):
            return Time(self._transfer_seconds(op), 0.0)
        machine = machine_for(op.result.device)
        entry = machine.entry if kernel.enters else 0
        moved = sum(map(self._touched, (*kernel.reads, *op.values)))
        if op.writes and info(op).kind is Kind.SCATTER:
            moved -= 2 * self._touched(op.result)
        if moved <= _SCALAR_BYTES:  # such as an optimizer's bias corrections, which the host works out
            return Time(_SCALAR_SECONDS + entry, 0.0)
        work = moved / (machine.bandwidth * (_CACHE_SPEEDUP if moved <= machine.cache else 1))
        if is_heavy(op):
            start = machine.convolution_launch if info(op).scratch is Scratch.CONVOLUTION else machine.heavy_launch
            work = start + machine.heavy_traffic * work
        work += math.fsum(map(self._arithmetic, kernel.fused or (op,)))
        if allocated > machine.mapped_above:
            work += allocated / machine.mapping_bandwidth
        launch = entry + (machine.generated_launch if kernel.fused else machine.launch)
        return Time(launch + work, 0.0) if machine is CPU else Time(launch, work + _SHORTEST_KERNEL)

    def _transfer_seconds(self, op: Op) -> float:
        """An accelerator copies beside its work. A CPU copies for itself, and first faults in a new file's pages."""
        machine = machine_for(op.args[0].device if op.target is NEW_HOME else device_of(op))
        if machine is CPU and op.target is NEW_HOME:
            return machine.launch + self._touched(op.result) / machine.link
        if machine is CPU and op.target in (START_OUT, WAIT_IN):
            return machine.launch + 2 * self._touched(op.result) / machine.bandwidth
        return machine.launch

    def seconds_alone(self, op: Op) -> float:
        """The time of `op` as a kernel of its own."""
        return 0.0 if op.is_view else max(self.time(Kernel(op, op.operands, op.values), 0))


def overlapped(times: Iterable[Time]) -> Iterator[float]:
    """What each kernel adds to the whole. The host's time costs nothing while the device still has work queued."""
    queued = 0.0
    for host, device, apart in times:
        yield max(0.0, host - queued) + device + apart
        queued = min(max(0.0, queued - host) + device, _LONGEST_QUEUE)


def arithmetic_seconds(op: Op, sizes: Sizes) -> float:
    machine = machine_for(op.result.device)
    if flops := info(op).flops:
        return flops(op, sizes) / machine.flops(next(filter(is_low_precision, op.operands), op.result).dtype)
    slow = op.is_random or info(op).transcendental
    elements = max(evaluate(value.numel, sizes) for value in (*op.values, *op.operands[:1] * (not op.writes)))
    return elements * (machine.transcendental if slow else machine.element)


def touched_bytes(value: Value, sizes: Sizes) -> int:
    if value.dtype is None or 0 not in value.stride:
        return value.nbytes(sizes)
    spanned = [size for size, stride in zip(value.shape, value.stride, strict=True) if stride != 0]
    return math.prod(concrete(spanned, sizes)) * value.dtype.itemsize
