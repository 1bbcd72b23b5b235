"""A graph whose plan would need more memory than eager runs op by op, as it was written."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lowtide.compat.autograd import has_saved_tensor_hooks
from lowtide.compat.dynamo_graphs import replacing_nodes
from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import CUT
from lowtide.options import Options
from lowtide.remarks import Refusal
from lowtide.runtime.eager import InEager
from lowtide.runtime.steps import Run, Step
from lowtide.search.planner import Plan
from lowtide.units import size_text

# A plan may exceed eager by this share, or by these bytes if that is more. The two counts are no finer than that.
_EXCESS, _EXCESS_BYTES = 0.01, 256 << 10
# An update has no backward and no library's scratch, so its counts are finer.
_EXCESS_BYTES_OF_AN_UPDATE = 32 << 10
# Counting eager's bytes takes a run on fake tensors. A plan with this share of the unrewritten graph's is spared it.
_CLEARLY_LESS = 0.5


class LeanerAsWritten(Exception):
    """Raised in place of running a plan, before anything has changed."""

    def __init__(self, step: Step, run: Run) -> None:
        self.step, self.run = step, run


def or_as_written(planned: Plan, options: Options, in_eager: InEager, calls: int, *, is_last: bool) -> Plan:
    """`planned`, or a plan that is `as_written`. Other graphs run beside what this one saves, unless it `is_last`."""
    working = planned.estimate.working
    # The unrewritten graph of an update has a temporary for each op that eager runs in place.
    is_update = _is_update(planned, in_eager)
    clearly_less = 0 if is_update or replacing_nodes(in_eager.module) else _CLEARLY_LESS * planned.before.working
    excess_bytes = _EXCESS_BYTES_OF_AN_UPDATE if is_update else _EXCESS_BYTES
    if working <= max(excess_bytes, clearly_less) or options.offload or options.arena:
        return planned
    with _without_hooks():
        need = in_eager.need(planned.sizes)
    if need is None:
        return planned
    eager, saved = max(need.forward, need.backward), _saved(planned.estimate)
    ours, eagers = working + (calls - 1) * saved, eager + (calls - 1) * need.saved
    spares_later_graphs = not is_last and calls == 1 and saved < need.saved
    if spares_later_graphs or ours - eagers <= max(excess_bytes, _EXCESS * eagers):
        return planned
    reason = f"the code runs as written, in {size_text(eager)}, since its best plan would work in {size_text(working)}"
    graph, estimate = planned.written_out.unrewritten, _peaking_at(eager, planned.written_out.before)
    refusals = [Refusal("passes", reason), *planned.refusals]
    return Plan(graph, estimate, graph, estimate, planned.executor, planned.sizes, (), refusals, as_written=True)


def at_eagers_peak(planned: Plan, in_eager: InEager) -> Plan:
    """A plan that is `as_written`, after it has been estimated for other sizes."""
    with _without_hooks():
        need = in_eager.need(planned.sizes)
    estimate = _peaking_at(max(need.forward, need.backward), planned.before) if need else planned.before
    return replace(planned, estimate=estimate, before=estimate)


def _without_hooks() -> AbstractContextManager[Any]:
    """The caller's hooks, such as a checkpoint's, must not be given the fake tensors."""
    return saved_tensors_hooks(Tensor.detach, lambda saved: saved) if has_saved_tensor_hooks() else nullcontext()


def _is_update(planned: Plan, in_eager: InEager) -> bool:
    """Whether it writes to its inputs, and differentiates nothing."""
    graph = planned.unrewritten
    differentiates = in_eager.module.graph.find_nodes(op="call_function", target=torch.autograd.grad)
    if differentiates or any(op.target is CUT for op in graph.ops):
        return False
    return any(graph.root(value) in graph.inputs for op in graph.ops for value in op.writes)


def unless_leaner(planned: Callable[..., Any], as_written: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return planned(*args)
        except LeanerAsWritten as raised:
            waiting = _Waiting(raised.step)
            raised.run.saved = weakref.ref(waiting)
        outputs = as_written(*args)
        for output in outputs:
            if isinstance(output, Tensor) and output.grad_fn and not any(output is arg for arg in args):
                output.grad_fn.register_prehook(waiting)
        return outputs

    return call


class _Waiting:
    """It lives as long as the autograd graph of a call, and tells its step when backward has begun."""

    def __init__(self, step: Step) -> None:
        self._step = weakref.ref(step)

    def __call__(self, _: Any) -> None:
        if step := self._step():
            step.has_backward = True


def _saved(estimate: Estimate) -> int:
    at = next((index for index, op in enumerate(estimate.ops) if op.target is CUT), 0)
    return sum(each.nbytes for each in estimate.lifetimes if each.first < at <= each.last)


def _peaking_at(working: int, estimate: Estimate) -> Estimate:
    """Eager's memory is known only at its peak. The unrewritten graph's stands for the rest."""
    excess = [max(0, live - working) for live in estimate.live]
    excess[estimate.peak_index] = estimate.working - working
    return replace(estimate, scratch=[scratch - over for scratch, over in zip(estimate.scratch, excess, strict=True)])
