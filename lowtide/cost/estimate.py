"""The memory model: the bytes live at each kernel. With the cost model's times, this is what every decision asks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch

from lowtide.compat.footprint import Event
from lowtide.cost.lanes import added_seconds
from lowtide.cost.layers import in_other_layers, in_transit, is_pick_of_inputs
from lowtide.cost.lifetimes import Lifetime
from lowtide.cost.timing import Costs, Time, Timer, turn_seconds
from lowtide.graph.intrinsics import (
    CUT,
    PART,
    Loop,
    Surroundings,
    cut_of,
    is_fence,
    is_shared_copy,
    passed_along,
    surroundings_of,
)
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.layers.ports import Port
from lowtide.graph.layers.runs import copies
from lowtide.graph.simplify import escaping
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.graph.tiles import Tiles
from lowtide.graph.transfers import home_of, starts_in
from lowtide.target.devices import most_rounding, target_of
from lowtide.target.kernels import Kernel, kernels_of
from lowtide.target.machines import machine_for
from lowtide.target.scratch.cuda import room_for_workspace
from lowtide.target.segments import Segment

Footprint = Callable[[Segment, tuple[int, ...], Sizes], "list[Event] | None"]


@dataclass(frozen=True)
class Estimate:
    """Per kernel: its op, its scratch bytes (for a loop, the body's peak) and its time. `held` is the inputs' bytes.

    All bytes are those of the fullest device. If the graph uses accelerators, `cards` has the inputs' bytes on each,
    and the host's memory does not count. `linked` is the bytes that go to the host and come from it, in all.
    """

    ops: Sequence[Op]
    scratch: Sequence[int]
    times: Sequence[float]
    lifetimes: Sequence[Lifetime]
    held: int
    cards: Mapping[torch.device, int] = field(default_factory=dict)
    linked: int = 0

    @cached_property
    def live(self) -> list[int]:
        """The bytes above `held` during each kernel. Scratch is counted as if it were on the fullest device."""
        if not self.cards:
            stored = self._stored(self.lifetimes, 0)
        else:
            most = max(self.cards.values())
            on_each = [
                self._stored([each for each in self.lifetimes if each.value.device == card], held - most)
                for card, held in self.cards.items()
            ]
            stored = [max(each) for each in zip(*on_each, strict=True)]
        return [nbytes + scratch for nbytes, scratch in zip(stored, self.scratch, strict=False)]

    def _stored(self, lifetimes: Sequence[Lifetime], start: int) -> list[int]:
        changes = [start] + [0] * len(self.ops)
        for lifetime in lifetimes:
            changes[lifetime.first] += lifetime.nbytes
            changes[lifetime.last + 1] -= lifetime.nbytes
        return list(accumulate(changes))

    @cached_property
    def working(self) -> int:
        return max(self.live, default=0)

    @property
    def peak(self) -> int:
        return self.held + self.working

    @cached_property
    def seconds(self) -> float:
        return sum(self.times) + 1e-9

    @cached_property
    def compilations(self) -> int:
        """The distinct loops, each of which is code to compile, and one more if there are fences."""
        loops = [op.target for op in self.ops if isinstance(op.target, Loop)]
        bodies = {loop if loop.symbol == PART else loop.body.structure for loop in loops}
        return len(bodies) + any(map(is_fence, self.ops))

    @property
    def peak_index(self) -> int:
        return self.live.index(self.working) if self.live else 0

    def live_at(self, index: int) -> list[Lifetime]:
        """The largest first. A value of a folded body counts its copies in the other layers."""
        alive: dict[Value, Lifetime] = {}
        for each in (each for each in self.lifetimes if each.first <= index <= each.last):
            own = alive.get(each.value)
            alive[each.value] = replace(own, nbytes=own.nbytes + each.nbytes) if own else each
        return sorted(alive.values(), key=lambda lifetime: -lifetime.nbytes)


class Model:
    """Estimates graphs for one executor at one choice of sizes.

    Inside a generated segment it goes by Inductor's rules of thumb. Given `footprint`, it asks the compiled code.
    A `bounded` model counts the most that a GPU's allocator may add to each block, as a byte budget must.
    """

    def __init__(
        self, executor: str, sizes: Sizes, footprint: Footprint | None = None, *, bounded: bool = False
    ) -> None:
        self.executor, self.sizes, self.footprint, self.bounded = executor, sizes, footprint, bounded
        self.costs = Costs(sizes)
        self._kernels: dict[str, tuple[Graph, list[Kernel]]] = {}
        self._bodies: dict[tuple[object, ...], Estimate] = {}
        self._within: dict[int, Model] = {}

    def within(self, samples: int) -> Model:
        """The model for the body of a loop over parts of `samples`."""
        if samples not in self._within:
            inner = Model(self.executor, {**self.sizes, PART: samples}, self.footprint, bounded=self.bounded)
            inner._kernels, self._within[samples] = self._kernels, inner
        return self._within[samples]

    def estimate(self, graph: Graph, owned: Collection[Value] = ()) -> Estimate:
        return self._estimate(graph, kernels_of(graph, self.executor, owned), self.costs)

    def body(self, loop: Loop, rows: int) -> Estimate:
        """One shard of `rows` rows."""
        if loop.symbol == PART:
            if (loop.body, rows) not in self._bodies:
                self._bodies[loop.body, rows] = self.within(rows).estimate(loop.body)
            return self._bodies[loop.body, rows]
        key = loop.body.structure  # equal layers give equal loops
        if key not in self._kernels:
            self._kernels[key] = loop.body, kernels_of(loop.body, self.executor)
        own = loop.shard_sizes(rows, self.sizes)
        if (shard := (key, *own.values())) not in self._bodies:
            self._bodies[shard] = self._estimate(*self._kernels[key], Costs({**self.sizes, **own}))
        return self._bodies[shard]

    def loop(self, op: Op, rows: int) -> tuple[int, float]:
        """The scratch bytes and the time of a loop, were it run `rows` at a time."""
        rows = op.target.rows_in(evaluate(op.target.extent, self.sizes), rows)
        shard = self.body(op.target, rows)
        numbers = 0 if op.target.skipped is None else evaluate(op.target.extent, self.sizes) * torch.int64.itemsize
        return shard.working + numbers, self.looping(op, rows, shard.seconds)

    def looping(self, op: Op, rows: int, seconds: float) -> float:
        """The time of a loop whose body takes `seconds` for `rows` rows."""
        extent = evaluate(op.target.extent, self.sizes)
        full, rest = (op.target.shards(rows, self.sizes), 0) if isinstance(op.target, Tiles) else divmod(extent, rows)
        machine = machine_for(op.result.device)
        time = (full + (rest and (1 + rest / rows) / 2)) * seconds  # a short last shard still reads the weights
        time += (full + bool(rest)) * turn_seconds(op.target, machine)
        filled = sum(value.nbytes(self.sizes) for value in op.values if not op.writes)
        return time + filled / machine.bandwidth

    def _linked_by(self, op: Op) -> int:
        """The bytes that all turns of a loop send over the link."""
        extent = evaluate(op.target.extent, self.sizes)
        rows = op.target.rows_in(extent)
        full, rest = divmod(extent, rows)
        linked = self.body(op.target, rows).linked
        return full * linked + (self.body(op.target, rest).linked if linked and rest else 0)

    def _estimate(self, graph: Graph, kernels: list[Kernel], costs: Costs) -> Estimate:
        sizes = costs.sizes
        last_read = {graph.root(value): index for index, kernel in enumerate(kernels) for value in kernel.reads}
        around = surroundings_of(graph)
        for value, last in _handed_out(graph, around, kernels):
            last_read[graph.root(value)] = max(last, last_read.get(graph.root(value), 0))
        freed_at = _freeing_points(kernels)
        spans: dict[Value, tuple[int, int]] = {}
        scratch, times = [], []
        timer = Timer(costs, graph.base)
        for index, kernel in enumerate(kernels):
            op, allocated = kernel.op, 0
            dying = [root for root in map(graph.root, kernel.overwritable) if last_read[root] == index]
            for value in () if graph.stacks and is_pick_of_inputs(graph, op) else kernel.creates:
                if dying and (taken := dying.pop()) in spans:
                    spans[taken] = spans[taken][0], index - 1
                else:
                    allocated += value.nbytes(sizes)
                # The autograd engine holds the gradients that it passes in until backward returns.
                last = len(kernels) if op.target is CUT else max(index, last_read.get(value, index))
                spans[value] = index, freed_at[last]
            if isinstance(op.target, Loop):
                extra, seconds = self.loop(op, op.target.rows)
                time = Time(0.0, 0.0, seconds, self._linked_by(op))
            elif isinstance(op.target, Port):
                extra, time = 0, Time(0.0, 0.0)
            else:
                extra, time = 0 if kernel.fused else costs.scratch(op), timer.time(kernel, allocated)
            scratch.append(extra)
            times.append(time)
        lifetimes = [Lifetime(value, value.nbytes(sizes), *span) for value, span in spans.items()]
        ops = [kernel.op for kernel in kernels]
        linked = sum(time.linked * copies(graph, op) for op, time in zip(ops, times, strict=True) if time.linked)
        added = added_seconds(graph, ops, times)
        estimate = Estimate(ops, scratch, added, lifetimes, *_held(graph, lifetimes, sizes), linked)
        estimate = self._corrected(estimate, graph, kernels, sizes) if self.footprint else estimate
        estimate = _with_rounding(estimate, graph, sizes) if self.bounded else estimate
        return _for_all_calls(_for_all_layers(estimate, graph), graph, around)

    def _corrected(self, estimate: Estimate, graph: Graph, kernels: list[Kernel], sizes: Sizes) -> Estimate:
        """Bring each segment's peak to that of its compiled code, by way of its kernels' scratch bytes."""
        assert self.footprint
        stored = [live - scratch for live, scratch in zip(estimate.live, estimate.scratch, strict=True)]
        scratch = list(estimate.scratch)
        ends = {lifetime.value: lifetime for lifetime in estimate.lifetimes}
        escapes = outliving(graph)
        for first, kernel in enumerate(kernels):
            if (
                not kernel.enters
                or (events := self.footprint(kernel.enters.segment, kernel.enters.donated, sizes)) is None
            ):
                continue
            span = range(first, first + kernel.enters.kernels)
            roots = [graph.root(value) for value in kernel.enters.segment.inputs]
            dying = {root: index for index, root in enumerate(roots) if root in ends and ends[root].last < span.stop}
            freed = {index: ends[root].nbytes for root, index in dying.items() if root not in escapes}
            changes = (event.nbytes if event.input is None else -freed.get(event.input, 0) for event in events)
            during = (live + event.scratch for live, event in zip(accumulate(changes), events, strict=True))
            before = stored[first] - sum(ends[value].nbytes for value in kernel.creates)
            before += sum(ends[root].nbytes for root in dying if ends[root].last < first)  # overwritten at once
            peak = before + max([0, *during])
            highest = max(span, key=estimate.live.__getitem__)
            for index in span:
                room = peak - stored[index]
                scratch[index] = room if index == highest else min(scratch[index], room)
        return replace(estimate, scratch=scratch)


def _handed_out(graph: Graph, around: Surroundings, kernels: list[Kernel]) -> Iterator[tuple[Value, int]]:
    """The values that others hold, each with the index of the last kernel during which they do."""
    end, cut = len(kernels), cut_of(graph)
    kept = set(() if around.drops_gradients else graph.returned)
    if cut and around.dropped:
        end = next(index for index, kernel in enumerate(kernels) if kernel.op.target is CUT)
        kept.update(x for at, x in enumerate(cut.args) if isinstance(x, Value) and at not in around.dropped)
    yield from ((value, end) for value in escaping(graph.but(outputs=())))
    yield from ((value, len(kernels)) for value in kept)


def _held(graph: Graph, lifetimes: Sequence[Lifetime], sizes: Sizes) -> tuple[int, dict[torch.device, int]]:
    """An estimate's `held` and `cards`."""
    homes = {*map(home_of, starts_in(graph)), *graph.hosting.inputs}
    held = dict.fromkeys((each.value.device for each in lifetimes), 0)
    for value in graph.inputs:
        held[value.device] = held.get(value.device, 0) + (0 if value in homes else value.nbytes(sizes))
    cards = {device: nbytes for device, nbytes in held.items() if not target_of(device).is_cpu}
    return max((cards or held).values(), default=0), cards


def _for_all_layers(estimate: Estimate, graph: Graph) -> Estimate:
    if not graph.stacks:
        return estimate
    times = [seconds * copies(graph, op) for op, seconds in zip(estimate.ops, estimate.times, strict=True)]
    others = [*in_other_layers(graph, estimate.ops, estimate.lifetimes), *in_transit(graph, estimate.ops)]
    return replace(estimate, times=times, lifetimes=[*estimate.lifetimes, *others])


def _for_all_calls(estimate: Estimate, graph: Graph, around: Surroundings) -> Estimate:
    """The last call's forward and backward run beside what all the others have saved."""
    if around.calls == 1:
        return estimate
    at, end = next(index for index, op in enumerate(estimate.ops) if op.target is CUT), len(estimate.ops) - 1
    read = {graph.root(x) for op in graph.ops[graph.position[estimate.ops[at]] + 1 :] for x in op.operands}
    dropped = {output for output, source in passed_along(graph).items() if read.isdisjoint((output, source))}
    crossing = (each for each in estimate.lifetimes if each.first < at <= each.last and each.value not in dropped)
    saved = (each for each in crossing if not is_shared_copy(graph, each.value))
    others = [Lifetime(each.value, (around.calls - 1) * each.nbytes, 0, end) for each in saved]
    return replace(estimate, lifetimes=[*estimate.lifetimes, *others])


def _with_rounding(estimate: Estimate, graph: Graph, sizes: Sizes) -> Estimate:
    """The scratch of a kernel is taken to be one more block, and a library's workspace gets room."""
    extra = [replace(each, nbytes=most_rounding(each.nbytes, each.value.device)) for each in estimate.lifetimes]
    scratch = [
        nbytes + (most_rounding(nbytes, op.result.device) + room_for_workspace(op, sizes) if op.values else 0)
        for op, nbytes in zip(estimate.ops, estimate.scratch, strict=True)
    ]
    rounding = replace(estimate, lifetimes=extra, scratch=scratch, cards=dict.fromkeys(estimate.cards, 0))
    return replace(estimate, scratch=_for_all_layers(rounding, graph).live)


def outliving(graph: Graph) -> set[Value]:
    """The roots that someone else still holds at the end: the caller its results, and autograd the tangents."""
    tangents = [value for op in graph.ops if op.target is CUT for value in op.values]
    return {*map(graph.root, escaping(graph)), *tangents}


def _freeing_points(kernels: list[Kernel]) -> list[int]:
    """For a last read at each index, and for none at all, the kernel after which the memory is given back."""
    points = [len(kernels) - 1] * (len(kernels) + 1)
    for index in reversed(range(len(kernels))):
        points[index] = index if kernels[index].frees else points[index + 1]
    return points
