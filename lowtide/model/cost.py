"""The cost model. It ranks plans, so only the ratios between its constants matter.

They are fixed rather than measured, so that a program gets the same plan on every run and on every rank.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import torch

from lowtide.graph.intrinsics import CUT, Constant, OnDemand
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import factors, is_heavy, is_low_precision, is_product
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.model.devices import is_cpu
from lowtide.model.kernels import Kernel
from lowtide.model.scratch import scratch_bytes

_TRANSCENDENTAL = ("exp", "log", "tanh", "sigmoid", "erf", "gelu", "silu", "softmax", "sin", "cos", "softplus")
_CACHE_SPEEDUP = 2.5
_SCALAR_BYTES, _SCALAR_SECONDS = 32, 1.5e-6


@dataclass(frozen=True)
class Machine:
    flops: float  # of float32 matmuls, per second
    low_precision_flops: float
    bandwidth: float  # bytes per second
    launch: float  # seconds for one ATen call
    entry: float  # seconds to enter generated code
    element: float  # seconds for one simple op on one element
    transcendental: float
    cache: int  # a kernel that moves at most these bytes finds them in the last level of cache
    # glibc takes a block above this size from the kernel each time, and every page of it faults.
    mapped_above: float = math.inf
    mapping_bandwidth: float = math.inf
    # A CPU's matmul wakes its threads, and copies its operands into tiles.
    heavy_launch: float = 0.0
    heavy_traffic: float = 1.0


CPU = Machine(
    130e9, 130e9, 25e9, 5e-6, 30e-6, 1.5e-11, 2.5e-10, 6 << 20,
    mapped_above=32 << 20, mapping_bandwidth=4e9, heavy_launch=20e-6, heavy_traffic=1.5,
)  # fmt: skip
GPU = Machine(50e12, 680e12, 3.5e12, 6e-6, 30e-6, 2e-14, 2e-13, 24 << 20, heavy_traffic=0.3)


def machine_for(device: torch.device) -> Machine:
    return CPU if is_cpu(device) else GPU


class Costs:
    """What kernels cost at one choice of sizes. It remembers, since candidates share most of their ops."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.scratch = cache(lambda op: scratch_bytes(op, sizes))
        self._arithmetic = cache(lambda op: arithmetic_seconds(op, sizes))
        self._touched = cache(lambda value: touched_bytes(value, sizes))

    def seconds(self, kernel: Kernel, allocated: int) -> float:
        """`allocated` is the bytes of new memory that it writes to."""
        op = kernel.op
        if op.target is CUT or isinstance(op.target, (Constant, OnDemand)) or not op.values:
            return 0.0
        machine = machine_for(op.result.device)
        moved = sum(map(self._touched, (*kernel.reads, *op.values)))
        if op.writes and op.name.startswith(("index_put", "index_add", "scatter")):
            moved -= 2 * self._touched(op.result)
        if moved <= _SCALAR_BYTES:  # such as an optimizer's bias corrections, which the host works out
            return _SCALAR_SECONDS + (machine.entry if kernel.enters else 0)
        time = moved / (machine.bandwidth * (_CACHE_SPEEDUP if moved <= machine.cache else 1))
        if is_heavy(op):
            time = machine.heavy_launch + machine.heavy_traffic * time
        time += math.fsum(map(self._arithmetic, kernel.fused or (op,)))
        if allocated > machine.mapped_above:
            time += allocated / machine.mapping_bandwidth
        launch = machine.launch / 4 if kernel.fused else machine.launch
        return time + launch + (machine.entry if kernel.enters else 0)

    def seconds_alone(self, op: Op) -> float:
        """The time of `op` as a kernel of its own."""
        return 0.0 if op.is_view else self.seconds(Kernel(op, op.operands, op.values), 0)


def arithmetic_seconds(op: Op, sizes: Sizes) -> float:
    machine = machine_for(op.result.device)
    if is_heavy(op):
        low = any(map(is_low_precision, op.operands))
        return _flops(op, sizes) / (machine.low_precision_flops if low else machine.flops)
    slow = op.is_random or _is_transcendental(op.name)
    elements = max(evaluate(value.numel, sizes) for value in (*op.values, *op.operands[:1] * (not op.writes)))
    return elements * (machine.transcendental if slow else machine.element)


@cache
def _is_transcendental(name: str) -> bool:
    return any(word in name for word in _TRANSCENDENTAL) and "logical" not in name


def touched_bytes(value: Value, sizes: Sizes) -> int:
    if value.dtype is None or 0 not in value.stride:
        return value.nbytes(sizes)
    spanned = [size for size, stride in zip(value.shape, value.stride, strict=True) if stride != 0]
    return math.prod(concrete(spanned, sizes)) * value.dtype.itemsize


def _flops(op: Op, sizes: Sizes) -> float:
    named, passes = op.named, 2.5 if "backward" in op.name else 1
    if is_product(op):
        return 2 * evaluate(op.result.numel, sizes) * evaluate(factors(op)[0].shape[-1], sizes)
    if "query" in named and "key" in named:
        pairs = evaluate(named["query"].numel, sizes) * evaluate(named["key"].shape[-2], sizes)
        return passes * 4 * pairs / (2 if named.get("is_causal") else 1)
    if isinstance(weight := named.get("weight"), Value):
        output = named.get("grad_output", op.result)
        return passes * 2 * evaluate(output.numel, sizes) * math.prod(concrete(weight.shape[1:], sizes))
    largest = max(op.operands, key=lambda value: value.nbytes(sizes))
    return passes * 2 * evaluate(largest.numel, sizes) * max(concrete(op.result.shape[-1:], sizes), default=1)
