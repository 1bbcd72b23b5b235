"""Finds the steps of a training loop that lowtide does not see. A step is the graphs that run up to a backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import is_in_backward
from lowtide.compat.dataless import has_data
from lowtide.compat.ddp import active_ddp
from lowtide.compat.symbolic import undisturbed
from lowtide.graph.sizes import Sizes
from lowtide.hosting.cells import kept_bytes
from lowtide.remarks import Refusal, Rewrite, is_collecting, take_recent
from lowtide.runtime.copies import SharedCopies
from lowtide.runtime.ledger import Ledger
from lowtide.runtime.runner import Runner
from lowtide.runtime.storages import Input, inputs_in
from lowtide.search.planner import Plan
from lowtide.target.devices import Target, planning_for, target_of

if TYPE_CHECKING:
    from lowtide.runtime.program import Program

# A result that is kept and never differentiated would otherwise hold its step open for ever.
_MOST_RUNS = 4096
_CPU = torch.device("cpu")

step_numbers = count()


@dataclass(eq=False)
class Run:
    """One call of a graph. `saved` gives None unless it waits for its backward.

    `is_in_job` says that a report counts what training holds around it.
    """

    program: Program
    runner: Runner
    sizes: Sizes
    inputs: list[Input]
    has_data: bool
    target: Target  # that CPU tensors stand for
    saved: Callable[[], object] = lambda: None
    is_in_job: bool = False
    in_use: int | None = None  # what a GPU's allocator had handed out as it began
    kept: int = 0  # the part of that which is copies of hosted weights

    @property
    def adds(self) -> bool:
        """Whether its gradients go into those of an earlier batch."""
        trained = [each for each in self.inputs if each.is_weight and each.requires_grad]
        return bool(self.program.returns and trained) and all(each.has_gradient for each in trained)

    @property
    def is_update(self) -> bool:
        """Whether it writes most of its weights. A forward may write a few, as an embedding with `max_norm` does."""
        graph = self.program.joint.graph
        inputs = zip((value for value in graph.inputs if value.dtype), self.inputs, strict=False)
        written = [value in graph.written for value, given in inputs if given.is_weight and given.requires_grad]
        return self.program.returns is None and 2 * sum(written) > len(written)

    @cached_property
    def plan(self) -> Plan:
        """With its figures for this call's sizes, and beside a graph that was never folded."""
        with undisturbed(), planning_for(self.target):
            return self.counted(self.program.resized(self.runner.plan.written_out, self.sizes))

    def counted(self, plan: Plan) -> Plan:
        return self.program.in_training(plan, adds=self.adds) if self.is_in_job else plan

    @property
    def is_leanest(self) -> bool:
        return self.program.options.budget == "min"


@dataclass(eq=False)
class Step:
    """`weights` are those that its records read. `is_explained` says that a report asked for it, and not training."""

    runs: list[Run] = field(default_factory=list)
    weights: list[Input] = field(default_factory=list)
    remarks: list[Refusal | Rewrite] = field(default_factory=list)
    has_backward: bool = False
    is_explained: bool = field(default_factory=is_collecting)
    number: int = field(default_factory=step_numbers.__next__)
    ledger: Ledger | None = None
    ddp: Callable[[], Any] = lambda: None  # the wrapper that a graph of it ran in
    _copies: dict[tuple[object, int], SharedCopies] = field(default_factory=dict)

    @property
    def is_training(self) -> bool:
        return self.has_backward and not self.is_explained

    @property
    def is_over(self) -> bool:
        is_waiting = not self.has_backward and any(run.saved() for run in self.runs)
        return len(self.runs) >= _MOST_RUNS or not (is_waiting or is_in_backward())

    def ledger_for(self, program: Program) -> Ledger:
        """This step's memory ledger. A new ledger forecasts from the last step that began with the same function."""
        if self.ledger is None:
            earlier = (step.ledger for step in _latest_first())
            self.ledger = Ledger(next((x for x in earlier if x and x.begins_with(program.site)), None))
        return self.ledger

    def copies_for(self, program: Program) -> SharedCopies:
        """Those of the pass through the layers that its latest run is part of."""
        earlier = sum(run.program.site is program.site for run in self.runs) - 1
        return self._copies.setdefault((program, earlier // program.calls), SharedCopies())

    def add(self, program: Program, runner: Runner, sizes: Sizes, args: Sequence[Any]) -> Run:
        is_real = all(has_data(arg) for arg in args if isinstance(arg, Tensor))
        inputs = inputs_in(args, is_first=not self.runs, share=program.callers.sharded.share)
        run = Run(program, runner, sizes, inputs, is_real, target_of(_CPU))
        if (ddp := active_ddp()) is not None:
            self.ddp = weakref.ref(ddp)
        for listener in run_listeners:
            listener(run, args)
        # Asking takes as long as ten launches, so of a stack of layers only the first is measured.
        is_repeated = bool(self.runs) and self.runs[-1].program is program
        if is_real and program.trains and program.device.type == "cuda" and not is_repeated:
            run.in_use, run.kept = torch.cuda.memory_allocated(program.device), kept_bytes(program.device)
        self.runs.append(run)
        return run


# Not per thread: memory is the process's, and on a GPU backward has a thread of its own. Programs own their steps, so
# that those are freed with the model.
_steps: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()
_current: Callable[[], Step | None] = lambda: None  # noqa: E731
# Each is called with every step of training, once that is over.
listeners: list[Callable[[Step], None]] = []
# Each is called with every run and its arguments, before it starts.
run_listeners: list[Callable[[Run, Sequence[Any]], None]] = []


def current_step() -> Step:
    """The step that a graph which runs now belongs to."""
    global _current
    step = _current()
    if step is None or step.is_over:
        if step and step.is_training:
            step.remarks += take_recent()
            for listener in listeners:
                listener(step)
        step = Step()
        _steps[step.number], _current = step, weakref.ref(step)
    return step


def latest_step() -> Step | None:
    return _current()


def note_weights(tensors: Iterable[Tensor]) -> None:
    """These are read outside any graph, by a record."""
    if (step := _current()) and len(step.weights) < _MOST_RUNS:
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
        step.weights += inputs_in(weights, is_first=True)
        if step.ledger:
            step.ledger.held.note(weights)


def has_reached_a_loss() -> bool:
    """Whether a graph of this step has made one, or a record is waiting for one."""
    step = _current()
    return step is not None and (bool(step.weights) or any(run.program.gives_a_loss for run in step.runs))


def training_steps() -> list[Step]:
    """Those that are remembered, the latest first."""
    if (step := _current()) and step.is_training:
        step.remarks += take_recent()
    return [step for step in _latest_first() if step.is_training]


def _latest_first() -> list[Step]:
    references = sorted(_steps.valuerefs(), key=lambda each: -each.key)
    return [step for each in references if (step := each())]
