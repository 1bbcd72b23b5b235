"""The cost model: the time of each kernel, from the constants in machines.py."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import CUT, Constant, Loop, OnDemand, Replay
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_heavy, is_low_precision, is_pointwise, is_reduction
from lowtide.graph.ops import Family, Kind, Scratch, info
from lowtide.graph.ops.arguments import reduced_dims
from lowtide.graph.sizes import Size, Sizes, concrete, evaluate
from lowtide.graph.transfers import LEND, NEW_HOME, START_OUT, WAIT_IN, Transfer, device_of, is_start
from lowtide.target.devices import target_of
from lowtide.target.kernels import Kernel
from lowtide.target.machines import Machine, machine_for
from lowtide.target.scratch import scratch_bytes

# A kernel that moves at most these bytes works on single numbers.
_SCALAR_BYTES = 32
# A GPU's matmul makes its result in square tiles. If those are few, it also cuts its depth into pieces.
_TILE, _SHORTEST_PIECE = 128, 512
# What a reduction down columns loses to the cache, as a share of an unvectorised loop's time.
_COLUMNWISE = 0.25
# The ops that may copy a tensor between the host and an accelerator, and wait for that.
_COPIES = {"_to_copy", "device_put", "copy_", "evict"}


class Time(NamedTuple):
    """The seconds that a kernel takes of the host, and of an accelerator, and the bytes that it sends over the link.

    A loop's are `apart`: they hide nothing else, so that its rows can be changed without estimating the graph again.
    """

    host: float
    device: float
    apart: float = 0.0
    linked: int = 0


class Costs:
    """What ops cost at one choice of sizes. It remembers, since candidates share most of their ops."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.scratch = cache(lambda op: scratch_bytes(op, sizes))
        self.arithmetic = cache(lambda op: arithmetic_seconds(op, sizes, self.machine(op.result.device)))
        self.touched = cache(lambda value: touched_bytes(value, sizes))
        self.machine = cache(machine_for)

    def seconds_alone(self, op: Op) -> float:
        """The time of `op` as a kernel of its own."""
        if op.is_view:
            return 0.0
        time = Timer(self, lambda value: value).time(Kernel(op, op.operands, op.values), 0)
        return max(time.host, time.device)


@dataclass(slots=True)
class _Launch:
    """Kernels that run as one. `in_hand` is what they have read or made, and `reduced` the size that they reduce to."""

    in_hand: set[Value] = field(default_factory=set)
    computed: set[Op] = field(default_factory=set)
    reduced: Size | None = None
    moved: int = 0
    arithmetic: float = 0.0
    seconds: float = 0.0


class Timer:
    """Times a graph's kernels, which it must be given in their order. `base` gives the value that a view is of."""

    def __init__(self, costs: Costs, base: Callable[[Value], Value]) -> None:
        self._costs, self._base, self._touched = costs, base, costs.touched
        self._launch = _Launch()

    def time(self, kernel: Kernel, allocated: int) -> Time:
        """`allocated` is the bytes of new memory that it writes to."""
        op = kernel.op
        if op.target is CUT or op.target is LEND or isinstance(op.target, (Constant, OnDemand)) or not op.values:
            return Time(0.0, 0.0)
        if op.target is NEW_HOME or isinstance(op.target, Transfer):
            return Time(self._transfer_seconds(op), 0.0, linked=self._touched(op.result) if is_start(op) else 0)
        machine = self._costs.machine(op.result.device)
        host = machine.entry if kernel.enters else 0.0
        if not self._joins(kernel):
            self._launch = _Launch()
            if self._moved(kernel) <= _SCALAR_BYTES:
                return Time(host + machine.scalar, 0.0)
            host += machine.generated_launch if kernel.fused else machine.launch
        if op.name in _COPIES and (card := _card_across_the_link(op)):
            nbytes = min(map(self._touched, (*op.operands, *op.values)))
            return Time(host, nbytes / card.link, linked=nbytes)
        work = self._added_to_the_launch(kernel, machine)
        if _convolves(op) and not machine.is_asynchronous:  # its scratch is its tensors, copied into another layout
            work += 2 * self._costs.scratch(op) / machine.bandwidth
        if allocated > machine.mapped_above:
            work += allocated / machine.mapping_bandwidth
        return Time(host, work) if machine.is_asynchronous else Time(host + work, 0.0)

    def _joins(self, kernel: Kernel) -> bool:
        """Inductor gives one loop to neighbours that share their largest tensor, unless they reduce it differently."""
        launch = self._launch
        if kernel.enters or not kernel.fused or not (shared := launch.in_hand.intersection(kernel.reads)):
            return False
        if launch.reduced is not None and _reduced_size(kernel.op) not in (None, launch.reduced):
            return False
        return max(map(self._touched, shared)) == max(map(self._touched, kernel.reads))

    def _added_to_the_launch(self, kernel: Kernel, machine: Machine) -> float:
        launch, before = self._launch, self._launch.seconds
        launch.moved += self._moved(kernel)
        new = set(kernel.fused or (kernel.op,)) - launch.computed
        launch.arithmetic += math.fsum(map(self._costs.arithmetic, new))
        launch.computed |= new
        if machine.unvectorised:
            share = _across_rows(kernel.op) if kernel.fused else _is_unvectorised(kernel.op)
            launch.arithmetic += share and share * machine.unvectorised * _extent(kernel.op, self._costs.sizes)
        launch.seconds = _launch_seconds(kernel.op, launch.moved, launch.arithmetic, machine)
        if kernel.fused:
            launch.in_hand.update(kernel.reads, kernel.op.values)
            launch.reduced = _reduced_size(kernel.op) or launch.reduced
        return launch.seconds - before

    def _moved(self, kernel: Kernel) -> int:
        """The bytes that it writes, and those that it reads and that its launch does not have in hand."""
        op, ops = kernel.op, kernel.fused or (kernel.op,)
        most = _extent(op, self._costs.sizes) if any(map(_looks_up, ops)) else math.inf
        read: dict[Value, int] = {}
        for value in kernel.reads:
            if value not in self._launch.in_hand and value.dtype:
                base, nbytes = self._base(value), min(self._touched(value), most * value.dtype.itemsize)
                read[base] = min(read.get(base, 0) + int(nbytes), self._touched(base))
        moved = sum(read.values()) + sum(map(self._touched, op.values))
        scatters_in_place = op.writes and info(op).kind is Kind.SCATTER
        return max(0, moved - 2 * self._touched(op.result)) if scatters_in_place else moved

    def _transfer_seconds(self, op: Op) -> float:
        """An accelerator copies beside its work. A CPU copies for itself, and first faults in a new file's pages."""
        machine = self._costs.machine(op.args[0].device if op.target is NEW_HOME else device_of(op))
        if machine.is_asynchronous:
            return machine.launch
        if op.target is NEW_HOME:
            return machine.launch + self._touched(op.result) / machine.link
        if op.target in (START_OUT, WAIT_IN):
            return machine.launch + 2 * self._touched(op.result) / machine.bandwidth
        return machine.launch


def turn_seconds(loop: Loop, machine: Machine) -> float:
    """What the driver takes to cut a shard and enter the loop's body."""
    dims = (*loop.dims, *(result.dim for result in loop.results))
    return machine.turn + machine.slicing * sum(dim is not None for dim in dims)


def arithmetic_seconds(op: Op, sizes: Sizes, machine: Machine | None = None) -> float:
    machine, record = machine or machine_for(op.result.device), info(op)
    if record.flops:
        dtype = next(filter(is_low_precision, op.operands), op.result).dtype
        flops, rate = record.flops(op, sizes), machine.flops(dtype, convolves=_convolves(op))
        return flops and flops / (rate * _share_of_rate(op, flops, sizes, machine))
    if op.is_random or isinstance(op.target, Replay):
        return max(evaluate(value.numel, sizes) for value in op.values) * machine.draw
    read = () if op.writes else op.operands[:1]
    elements = max(evaluate(value.numel, sizes) for value in (*op.values, *read))
    return elements * (record.transcendental * machine.transcendental or machine.element)


def product_share(batch: int, rows: int, depth: int, columns: int, machine: Machine) -> float:
    """The share of the full rate that a matmul's arithmetic reaches. Its traffic is counted apart from this."""
    edges = 1 + machine.thin * (1 / rows + 1 / depth + 1 / columns)
    tiles = batch * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    pieces = tiles * max(1, min(machine.processors // tiles, depth // _SHORTEST_PIECE))
    waves = pieces / machine.processors
    # A last wave leaves some processors idle. The library wins about half of that back, by choosing other tiles.
    return waves / ((waves + math.ceil(waves)) / 2) / edges


def _share_of_rate(op: Op, flops: float, sizes: Sizes, machine: Machine) -> float:
    if info(op).kind is Kind.PRODUCT:
        *batch, rows, columns = concrete(op.result.shape, sizes)
        depth = round(flops / (2 * math.prod(batch) * rows * columns))
        return product_share(math.prod(batch), rows, depth, columns, machine)
    if info(op).family is Family.ATTENTION:
        return machine.attention_share
    return machine.convolution_share if _convolves(op) else 1.0


@remembered
def _looks_up(op: Op) -> bool:
    return info(op).kind is Kind.GATHER


@remembered
def _is_unvectorised(op: Op) -> bool:
    if not (is_pointwise(op) or op.name == "copy_"):
        return False
    tensors = [value for value in (*op.values, *op.operands) if value.dtype]
    innermost = {_innermost(value) for value in tensors if value.shape == op.result.shape} - {None}
    return len(innermost) > 1 or {value.dtype is torch.bool for value in tensors} == {True, False}


@remembered
def _across_rows(op: Op) -> float:
    """A generated reduction that keeps the innermost dimension walks its operand a few columns at a time."""
    if not is_reduction(op) or (innermost := _innermost(op.operands[0])) is None:
        return 0
    return 0 if innermost in reduced_dims(op) else _COLUMNWISE


def _innermost(value: Value) -> int | None:
    return next((dim for dim in range(value.rank) if value.stride[dim] == 1 and value.shape[dim] != 1), None)


def _extent(op: Op, sizes: Sizes) -> int:
    """The elements that a kernel which ends in `op` runs over. It looks up no more than these in any table."""
    return max(evaluate(value.numel, sizes) for value in (*op.values, *(op.operands if is_reduction(op) else ())))


def _reduced_size(op: Op) -> Size | None:
    """A sum of everything fits any loop."""
    return op.result.numel if is_reduction(op) and op.result.numel != 1 else None


def _convolves(op: Op) -> bool:
    return info(op).scratch is Scratch.CONVOLUTION


def _launch_seconds(op: Op, moved: int, arithmetic: float, machine: Machine) -> float:
    start = machine.shortest_kernel
    traffic = moved / (machine.cache_bandwidth if moved <= machine.cache else machine.bandwidth)
    if is_heavy(op):
        start += machine.convolution_launch if _convolves(op) else machine.heavy_launch
        traffic *= machine.heavy_traffic
    return start + (arithmetic**machine.overlap + traffic**machine.overlap) ** (1 / machine.overlap)


def _card_across_the_link(op: Op) -> Machine | None:
    """The accelerator, if `op` has tensors both there and on the host."""
    devices = {value.device for value in (*op.operands, *op.values)}
    cards = [device for device in devices if not target_of(device).is_cpu]
    return machine_for(cards[0]) if 0 < len(cards) < len(devices) else None


def touched_bytes(value: Value, sizes: Sizes) -> int:
    if value.dtype is None or 0 not in value.stride:
        return value.nbytes(sizes)
    spanned = [size for size, stride in zip(value.shape, value.stride, strict=True) if stride != 0]
    return math.prod(concrete(spanned, sizes)) * value.dtype.itemsize
