"""Runs `scheduler.step()` after the graph, as plain Python.

Tracing most schedules would make the step number a constant. Ending the graph at the call would turn the gradients into
outputs, although a later `zero_grad()` drops them. If the code goes on to read anything that the call may change, the
graph ends at that read, so that the code sees the new value.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lowtide.capture.patches.deferred import defer
from lowtide.capture.patches.intercept import callers, end_graph, intercepts, notes, python_function, python_object
from lowtide.capture.schedules import Schedule
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.optimizers import note_step


@dataclass
class _Stale:
    """What the deferred calls may change."""

    objects: set[int] = field(default_factory=set)
    storages: set[int] = field(default_factory=set)
    anything: bool = False


@intercepts(InstructionTranslatorBase, "call_function")
def _call_function(call: Any, tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    function, bound = python_function(callee)
    scheduler = python_object(bound[0]) if bound else None
    if not isinstance(scheduler, LRScheduler) or getattr(function, "__name__", None) != "step":
        call(tx, callee, args, kwargs)
        return
    if args or kwargs or bound[0].source is None or isinstance(scheduler, ReduceLROnPlateau):
        end_graph("scheduler.step() takes an argument", "Call it after zero_grad(), or outside the step.")
    schedule = Schedule.of(scheduler)
    if _reads_pending_change(tx, scheduler, schedule):
        end_graph(
            "scheduler.step() may read what the step has changed", "Call it after zero_grad(), or outside the step."
        )
    stepped = tx.output.side_effects.id_to_variable.get(id(scheduler.optimizer))
    stepped = stepped is not None and tx.output.side_effects.has_pending_mutation_of_attr(stepped, "_opt_called")
    defer(tx, _step, [bound[0], ConstantVariable.create(stepped)])
    stale = notes(tx.output, _Stale)
    stale.objects.update(map(id, schedule.objects))
    stale.storages.update(map(storage_of, schedule.tensors))
    stale.anything |= schedule.may_write_elsewhere
    tx.push(ConstantVariable.create(None))


@intercepts(InstructionTranslatorBase, "push")
def _push(push: Any, tx: Any, variable: Any) -> None:
    stale = notes(tx.output, _Stale)
    if stale.objects and variable is not None and all(frame.f_code.co_name != "zero_grad" for frame in callers(tx)):
        tracked, value = tx.output.side_effects.id_to_variable, python_object(variable)
        if id(value) in stale.objects or any(tracked.get(key) is variable.unwrap() for key in stale.objects):
            _end()
        if stale.anything and variable.source is not None and not _only_leads_on(value):
            _end()
    push(tx, variable)


def _only_leads_on(value: Any) -> bool:
    """Whether `value` is an object or function, which is safe to load.

    Only what is later fetched from it may be stale.
    """
    return callable(value) or (hasattr(value, "__dict__") and not isinstance(value, Tensor))


@intercepts(SubgraphTracer, "create_node")
def _create_node(create: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    """End the graph if an op reads a tensor that the schedule may change, also inside a list or through a view."""
    node, output = create(tracer, *args, **kwargs), tracer.output_graph
    # A new input has no `grapharg` yet, which `output.graphargs` would read. It has no operands to check either.
    if node.op != "placeholder" and (storages := notes(output, _Stale).storages) and not output.should_exit:
        inputs = [argument for argument in output.graphargs if argument.is_tensor and argument.fake_tensor is not None]
        stale = {storage_of(each.fake_tensor) for each in inputs if storage_of(each.example) in storages}
        operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
        if any(isinstance(operand, Tensor) and storage_of(operand) in stale for operand in operands):
            _end()
    return node


def _end() -> NoReturn:
    end_graph("what scheduler.step() changes is read after it", "Read it last, or outside the step.")


def _reads_pending_change(tx: Any, scheduler: LRScheduler, schedule: Schedule) -> bool:
    """Whether the schedule could read something that the frame has changed. Deferred, it would see the old value."""
    effects, optimizer = tx.output.side_effects, scheduler.optimizer
    changed = {
        key
        for key, variable in effects.id_to_variable.items()
        if not isinstance(variable, TensorVariable)
        and not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
        and effects.is_modified(variable)
    }
    if schedule.runs_user_code:
        return bool(changed - set(map(id, [optimizer, optimizer.state, *optimizer.state.values()])))
    return not changed.isdisjoint(map(id, schedule.objects))


def _step(scheduler: LRScheduler, optimizer_stepped: bool) -> None:
    if optimizer_stepped:  # or the scheduler warns that it was called first
        note_step(scheduler.optimizer)
    scheduler.step()
