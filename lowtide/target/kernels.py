"""A graph as the kernels that an executor launches: what each reads and allocates. Both models start from these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch

from lowtide.compat.inductor import USUAL_INLINING, Inlining
from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import ROWS, Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import allocates, is_heavy, is_inlinable, is_reduction
from lowtide.graph.layers.ports import Port
from lowtide.graph.ops import Kind, info
from lowtide.graph.sizes import symbols_in
from lowtide.target.devices import target_of
from lowtide.target.segments import Segment, donations, segmented

aten = torch.ops.aten

# Below these rows, BLAS may sum a product in one long chain, with five times the usual error.
THIN_ROWS = 16
# Inductor gives these a buffer instead of computing them again at each use.
_SLOW_ON_CPU = {"exp", "log", "log10", "log1p", "log2", "sigmoid", "tanh"}
# Most of what a loop's body reads is one number for each row, and a GPU computes far quicker than it reads.
_INLINING_IN_GPU_LOOPS = Inlining(32, 32, 150)
# Where forward and backward share a segment, a buffer waits from one to the other, often in float32. A norm of a
# residual sum has five or six reads.
_INLINING_INTO_BACKWARD = USUAL_INLINING._replace(reads_if_shared=8)

_BUFFERED = {"cat", "copy_", "cumsum", "avg_pool2d", "_low_memory_max_pool_with_offsets", "avg_pool2d_backward"}


class Entry(NamedTuple):
    segment: Segment
    donated: tuple[int, ...]
    kernels: int


@dataclass(slots=True)
class Kernel:
    op: Op
    reads: Collection[Value]
    creates: tuple[Value, ...]
    fused: Collection[Op] = ()  # in generated code
    overwritable: Collection[Value] = ()  # what its result may take the place of, if this is the last read
    frees: bool = True  # a CPU's neighbouring kernels are one call, and nothing is freed inside it
    enters: Entry | None = None  # on the first of its segment


def kernels_of(graph: Graph, executor: str, owned: Collection[Value] = ()) -> list[Kernel]:
    if executor == "aten":
        return [_call(graph, op) for op in graph.ops if not op.is_view]
    parts = segmented(graph)
    donated = donations(graph, parts, owned)
    kernels: list[Kernel] = []
    for part in parts:
        kernels += _Fusion(graph, part, donated[part]).kernels() if isinstance(part, Segment) else [_call(graph, part)]
    return kernels


def inlining_of(segment: Segment) -> Inlining:
    results = [op.result for op in segment.ops if not op.is_view]
    if target_of(results[0].device).is_cpu:
        return USUAL_INLINING
    if any(ROWS in symbols_in(value.shape) for value in results):
        return _INLINING_IN_GPU_LOOPS
    has_both_ways = len({op.origin.backward for op in segment.ops if is_heavy(op)}) == 2
    return _INLINING_INTO_BACKWARD if has_both_ways else USUAL_INLINING


def _call(graph: Graph, op: Op) -> Kernel:
    if isinstance(op.target, Port):  # it hands its operands on, and they keep their memory
        return Kernel(op, op.operands, op.values, overwritable=op.operands)
    results = op.target.results if isinstance(op.target, Loop) else ()
    taken = [op.args[result.over] for result in results if result.over is not None]
    return Kernel(op, op.operands, op.values if allocates(op) else (), overwritable=taken)


def _is_scatter(op: Op) -> bool:
    """Generated code copies the first operand, and then writes into that copy."""
    return info(op).kind is Kind.SCATTER and not op.writes


@remembered
def _is_library_call(op: Op) -> bool:
    return not (is_inlinable(op) or is_reduction(op) or _is_scatter(op) or op.name in _BUFFERED)


class _Fusion:
    """Which values of a segment get a buffer, by Inductor's rules."""

    def __init__(self, graph: Graph, segment: Segment, donated: tuple[int, ...]) -> None:
        self.graph, self.segment, self.donated = graph, segment, donated
        self.ops = [op for op in segment.ops if not op.is_view]
        self.outputs, self.inlining = set(segment.outputs), inlining_of(segment)
        self.ours = {*(segment.inputs[index] for index in donated), *(x for op in self.ops for x in op.values)}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        for op in self.ops:
            for operand in op.operands:
                self.readers[graph.base(operand)].append(op)

    def kernels(self) -> list[Kernel]:
        kernels = list(self._without_internal_buffers(list(self._buffered())))
        for kernel, following in pairwise(kernels):
            on_cpu = target_of(kernel.op.values[0].device).is_cpu
            kernel.frees = not (on_cpu and kernel.fused and following.fused and not _is_scatter(kernel.op))
        for kernel in kernels[:1]:
            kernel.enters = Entry(self.segment, self.donated, len(kernels))
        return kernels

    def _buffered(self) -> Iterator[Kernel]:
        inlined: dict[Value, tuple[set[Value], set[Op]]] = {}
        for op in self.ops:
            if _is_library_call(op):
                yield _call(self.graph, op)
                continue
            reads, fused = set(), {op}
            for operand in op.operands:
                its_reads, its_ops = inlined.get(self.graph.base(operand), ({operand}, set()))
                reads |= its_reads
                fused |= its_ops
            if is_inlinable(op) and not self._needs_buffer(op) and not self._is_worth_a_buffer(op, reads, fused):
                inlined[op.result] = reads, fused
            else:
                yield Kernel(op, reads, op.values if allocates(op) else (), fused, self._overwritable(op, reads))

    def _overwritable(self, op: Op, reads: Collection[Value]) -> list[Value]:
        size = op.result.numel, op.result.dtype
        bases = [self.graph.base(value) for value in reads]
        return [value for value in bases if value in self.ours and (value.numel, value.dtype) == size]

    def _needs_buffer(self, op: Op) -> bool:
        readers = self.readers[op.result]
        return len(op.values) > 1 or op.result in self.outputs or any(map(_is_library_call, readers))

    def _is_worth_a_buffer(self, op: Op, reads: set[Value], fused: set[Op]) -> bool:
        if len(reads) > self.inlining.reads or len(fused) > self.inlining.ops:
            return True
        slow = target_of(op.result.device).is_cpu and any(each.name in _SLOW_ON_CPU for each in fused)
        return len(self.readers[op.result]) > 1 and (slow or len(reads) > self.inlining.reads_if_shared)

    def _without_internal_buffers(self, kernels: list[Kernel]) -> Iterator[Kernel]:
        """A buffer disappears when all its readers run in the same loop as its writer."""
        base = self.graph.base
        wave: dict[Value, int] = {}
        waves_of_readers: dict[Value, set[int]] = defaultdict(set)
        waves = []
        for kernel in kernels:
            waves.append(max((wave.get(base(value), 0) for value in kernel.reads), default=0))
            for value in kernel.reads:
                waves_of_readers[base(value)].add(waves[-1])
            wave.update(dict.fromkeys(kernel.op.values, waves[-1] + (not is_inlinable(kernel.op))))
        merged: dict[Value, Kernel] = {}
        for kernel, own_wave in zip(kernels, waves, strict=True):
            if sources := [merged[base(value)] for value in kernel.reads if base(value) in merged]:
                kernel.reads = {x for each in (kernel, *sources) for x in each.reads if base(x) not in merged}
                kernel.fused = {op for each in (kernel, *sources) for op in each.fused}
                kernel.overwritable = self._overwritable(kernel.op, kernel.reads)
            op = kernel.op
            if is_inlinable(op) and not self._needs_buffer(op) and waves_of_readers[op.result] == {own_wave}:
                merged[op.result] = kernel
            else:
                yield kernel
