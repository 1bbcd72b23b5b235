"""The memory model: the bytes live at each kernel. With the cost model's times, this is what every decision asks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from lowtide.graph.intrinsics import CUT, FETCH, ROWS, STORE, Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.simplify import escaping
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.model.cost import machine_for, seconds
from lowtide.model.kernels import Kernel, kernels_of
from lowtide.model.scratch import scratch_bytes


@dataclass(frozen=True, slots=True)
class Lifetime:
    """`value` holds `nbytes` from the kernel at `first` to the one at `last`, both included."""

    value: Value
    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Estimate:
    """Per kernel: its op, its scratch bytes (for a loop, the body's peak) and its time. `held` is the inputs' bytes."""

    ops: Sequence[Op]
    scratch: Sequence[int]
    times: Sequence[float]
    lifetimes: Sequence[Lifetime]
    held: int

    @cached_property
    def live(self) -> list[int]:
        """The bytes above `held` during each kernel."""
        changes = [0] * (len(self.ops) + 1)
        for lifetime in self.lifetimes:
            changes[lifetime.first] += lifetime.nbytes
            changes[lifetime.last + 1] -= lifetime.nbytes
        return [stored + scratch for stored, scratch in zip(accumulate(changes), self.scratch, strict=False)]

    @cached_property
    def working(self) -> int:
        return max(self.live, default=0)

    @property
    def peak(self) -> int:
        return self.held + self.working

    @cached_property
    def seconds(self) -> float:
        return sum(self.times) + 1e-9

    @property
    def peak_index(self) -> int:
        return self.live.index(self.working) if self.live else 0

    def live_at(self, index: int) -> list[Lifetime]:
        """The largest first."""
        alive = [lifetime for lifetime in self.lifetimes if lifetime.first <= index <= lifetime.last]
        return sorted(alive, key=lambda lifetime: -lifetime.nbytes)


class Model:
    """Estimates graphs for one executor at one choice of sizes."""

    def __init__(self, executor: str, sizes: Sizes) -> None:
        self.executor, self.sizes = executor, sizes
        self._kernels: dict[Graph, list[Kernel]] = {}
        self._bodies: dict[tuple[Graph, int], Estimate] = {}

    def estimate(self, graph: Graph, owned: Collection[Value] = ()) -> Estimate:
        return self._estimate(graph, kernels_of(graph, self.executor, owned), self.sizes)

    def body(self, loop: Loop, rows: int) -> Estimate:
        """One shard of `rows` rows."""
        body = loop.body
        if body not in self._kernels:
            self._kernels[body] = kernels_of(body, self.executor)
        if (body, rows) not in self._bodies:
            self._bodies[body, rows] = self._estimate(body, self._kernels[body], {**self.sizes, ROWS: rows})
        return self._bodies[body, rows]

    def loop(self, op: Op, rows: int) -> tuple[int, float]:
        """The scratch bytes and the time of a loop, were it run `rows` at a time."""
        extent = evaluate(op.target.extent, self.sizes)
        rows = max(1, min(rows, extent))
        full, rest = divmod(extent, rows)
        machine = machine_for(op.result.device)
        time = full * self.body(op.target, rows).seconds + (self.body(op.target, rest).seconds if rest else 0)
        time += (full + bool(rest)) * len(op.target.body.inputs) * machine.launch / 4
        filled = sum(value.nbytes(self.sizes) for value in op.values)
        return self.body(op.target, rows).working, time + filled / machine.bandwidth

    def _estimate(self, graph: Graph, kernels: list[Kernel], sizes: Sizes) -> Estimate:
        last_read = {graph.root(value): index for index, kernel in enumerate(kernels) for value in kernel.reads}
        last_read.update(dict.fromkeys(map(graph.root, escaping(graph)), len(kernels)))
        freed_at = _freeing_points(kernels)
        spans: dict[Value, tuple[int, int]] = {}
        scratch, times = [], []
        for index, kernel in enumerate(kernels):
            op, allocated = kernel.op, 0
            dying = [root for root in map(graph.root, kernel.overwritable) if last_read[root] == index]
            for value in kernel.creates:
                if dying and (taken := dying.pop()) in spans:
                    spans[taken] = spans[taken][0], index - 1
                else:
                    allocated += value.nbytes(sizes)
                # The autograd engine holds the gradients that it passes in until backward returns.
                last = len(kernels) if op.target is CUT else max(index, last_read.get(value, index))
                spans[value] = index, freed_at[last]
            if isinstance(op.target, Loop):
                extra, time = self.loop(op, op.target.rows)
            else:
                extra, time = 0 if kernel.fused else scratch_bytes(op, sizes), seconds(kernel, allocated, sizes)
            scratch.append(extra)
            times.append(time)
        lifetimes = [Lifetime(value, value.nbytes(sizes), *span) for value, span in spans.items()]
        homes = {op.args[0] for op in graph.ops if op.target in (FETCH, STORE)}
        held = sum(value.nbytes(sizes) for value in graph.inputs if value not in homes)
        return Estimate([kernel.op for kernel in kernels], scratch, times, lifetimes, held)


def _freeing_points(kernels: list[Kernel]) -> list[int]:
    """For a last read at each index, and for none at all, the kernel after which the memory is given back."""
    points = [len(kernels) - 1] * (len(kernels) + 1)
    for index in reversed(range(len(kernels))):
        points[index] = index if kernels[index].frees else points[index + 1]
    return points
