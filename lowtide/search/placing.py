"""`arena=True`: an offset in one buffer for each of a plan's intermediates, and the plan's memory with that buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from lowtide.cost.blocks import Block, blocks_of
from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.execute.arena import Layout, Slot
from lowtide.graph.intrinsics import ROWS, Loop
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.offsets import plan_offsets
from lowtide.policy import policy
from lowtide.remarks import Refusal, Rewrite
from lowtide.search.planner import Plan
from lowtide.target.devices import target_of
from lowtide.target.kernels import Kernel, kernels_of
from lowtide.units import size_text

_REMEMBERED_SHAPES = 256


class Placed(NamedTuple):
    layout: Layout
    estimate: Estimate


@dataclass(frozen=True, eq=False)
class PlacedPlan(Plan):
    """Its estimates count the whole arena at every kernel, used or not."""

    footprint: Footprint | None = None
    _placed: dict[Any, Placed] = field(default_factory=dict)

    def at(self, sizes: Sizes) -> Placed:
        if (placed := self._placed.get(key := tuple(sizes.values()))) is None:
            if len(self._placed) >= _REMEMBERED_SHAPES:
                self._placed.clear()
            # Where shapes keep changing, a search for each would cost more than it saves.
            seconds = policy().placing_seconds if sizes == self.sizes else 0
            placed = self._placed[key] = _place(self.graph, self.executor, sizes, self.footprint, seconds)
        return placed


def with_arena(
    plan: Plan, budget: int | str | None, replan: Callable[[int], Plan], footprint: Footprint | None
) -> Plan:
    """An arena can raise the peak. Then a byte budget is met by a leaner plan, or else by doing without the arena."""
    placed = _placed_plan(plan, footprint)
    if not isinstance(budget, int):
        return placed
    leaner = plan
    for _ in range(policy().arena_replans):
        aim = leaner.estimate.peak - (placed.estimate.peak - budget)
        if placed.estimate.peak <= budget or plan.estimate.peak > budget or aim <= plan.estimate.held:
            break
        placed = _placed_plan(leaner := replan(aim), footprint)
        if leaner.estimate.peak > aim:
            break
    if placed.estimate.peak <= budget:
        return placed
    reason = f"with an arena the peak would be {size_text(placed.estimate.peak)}, which is over the budget"
    hint = "gradients that outlive the graph cannot share its space: compile the whole step, or raise the budget"
    return replace(plan, refusals=[*plan.refusals, Refusal("arena", reason, hint=hint)])


def _placed_plan(plan: Plan, footprint: Footprint | None) -> Plan:
    placed = PlacedPlan(**{each.name: getattr(plan, each.name) for each in fields(Plan)}, footprint=footprint)
    layout, estimate = placed.at(plan.sizes)
    if not layout.size:
        reason = "every tensor is returned, tiny, or allocated inside a library's kernel"
        return replace(plan, refusals=[*plan.refusals, Refusal("arena", reason)])
    detail = (
        f"{layout.buffers:,} buffers share {size_text(layout.size)}, {layout.size / layout.largest_live_sum:.3f} times "
        f"their largest live sum; up to {size_text(estimate.working - layout.size)} stays outside"
    )
    rewrite = Rewrite("arena", detail, saved=plan.estimate.peak - estimate.peak)
    return replace(placed, estimate=estimate, rewrites=[*plan.rewrites, rewrite])


def _place(graph: Graph, executor: str, sizes: Sizes, footprint: Footprint | None, seconds: float) -> Placed:
    """A loop has one slot for all that its body places."""
    kernels, estimate = kernels_of(graph, executor), Model(executor, sizes).estimate(graph)
    blocks, scratch = blocks_of(graph, kernels, estimate, sizes, footprint), list(estimate.scratch)
    device = _device(estimate)
    inner: dict[Any, Layout] = {}
    for index, kernel in enumerate(kernels):
        if isinstance(loop := kernel.op.target, Loop):
            rows = loop.rows_in(evaluate(loop.extent, sizes))
            body = _place(loop.body, executor, {**sizes, ROWS: rows}, footprint, seconds / 4)
            inner[site := (kernel.op.result, "body")] = body.layout
            blocks.append(Block(site, body.layout.size, (index, 0), (index, 0)))
            scratch[index] = body.estimate.working - body.layout.size
    inside = [x for x in blocks if x.site is not None and x.nbytes >= policy().smallest_placed]
    ticks = {time: tick for tick, time in enumerate(sorted({time for x in inside for time in (x.first, x.last)}))}
    buffers = [(ticks[x.first], ticks[x.last] + 1, x.nbytes) for x in inside]
    alignment = target_of(device).alignment
    offsets = plan_offsets(buffers, alignment, method="greedy")
    if offsets.ratio > policy().placed_closely and seconds:
        offsets = plan_offsets(buffers, alignment, time_limit=seconds)
    slots = {x.site: Slot(at, x.nbytes, inner.get(x.site)) for x, at in zip(inside, offsets.offsets, strict=True)}
    outside = _most_live(set(blocks).difference(inside), kernels, scratch)
    stored = [live - extra for live, extra in zip(estimate.live, estimate.scratch, strict=True)]
    scratch = [offsets.size + live - counted for live, counted in zip(outside, stored, strict=True)]
    return Placed(Layout(slots, offsets.size, offsets.largest_live_sum, device), replace(estimate, scratch=scratch))


def _device(estimate: Estimate) -> torch.device:
    largest = max(estimate.lifetimes, key=lambda lifetime: lifetime.nbytes, default=None)
    return largest.value.device if largest else torch.device("cpu")


def _most_live(blocks: set[Block], kernels: Sequence[Kernel], scratch: Sequence[int]) -> list[int]:
    """For each kernel, the most that `blocks` and its scratch hold. A segment's kernels all get the segment's."""
    changes: list[list[tuple[float, bool, int]]] = [[] for _ in kernels]
    for block in blocks:
        changes[block.first[0]].append((block.first[1], False, block.nbytes))
        changes[block.last[0]].append((block.last[1], True, -block.nbytes))
    most: list[int] = []
    live = 0
    while len(most) < len(kernels):
        entry = kernels[len(most)].enters
        span = range(len(most), len(most) + (entry.kernels if entry else 1))
        levels = list(accumulate((change for at in span for *_, change in sorted(changes[at])), initial=live))
        most += [max(levels) + scratch[at] for at in span]
        live = levels[-1]
    return most
