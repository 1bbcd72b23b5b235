"""`scheduler.step()` runs after the graph, as plain Python.

Tracing a schedule would freeze the step number in most of them, and ending the graph at the call would make outputs
of the gradients that a later `zero_grad()` drops. If the code goes on to look at the scheduler or at a parameter
group, the graph ends there instead, so it sees the new rate.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lowtide.capture import stand_ins
from lowtide.compat.optimizers import note_step
from lowtide.compat.steps.intercept import end_graph, held, intercepts, notes, python_function, python_object


@dataclass
class _Deferred:
    stale: set[int] = field(default_factory=set)  # ids of the objects that the deferred calls will change


@intercepts(InstructionTranslatorBase, "call_function")
def _call_function(call: Any, tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    function, bound = python_function(callee)
    scheduler = python_object(bound[0]) if bound else None
    if not isinstance(scheduler, LRScheduler) or getattr(function, "__name__", None) != "step":
        call(tx, callee, args, kwargs)
        return
    if args or kwargs or bound[0].source is None or isinstance(scheduler, ReduceLROnPlateau):
        end_graph("scheduler.step() takes an argument", "Call it after zero_grad(), or outside the step.")
    if _reads_pending_change(tx, scheduler):
        end_graph(
            "scheduler.step() may read what the step has changed", "Call it after zero_grad(), or outside the step."
        )
    stepped = tx.output.side_effects.id_to_variable.get(id(scheduler.optimizer))
    stepped = stepped is not None and tx.output.side_effects.has_pending_mutation_of_attr(stepped, "_opt_called")
    tx.output.root_tx.debug_locals.append((held(tx, _step), [bound[0], ConstantVariable.create(stepped)]))
    notes(tx.output, _Deferred).stale.update(map(id, [scheduler, *scheduler.optimizer.param_groups]))
    tx.push(ConstantVariable.create(None))


@intercepts(InstructionTranslatorBase, "push")
def _push(push: Any, tx: Any, variable: Any) -> None:
    stale = notes(tx.output, _Deferred).stale
    if stale and variable is not None and tx.f_code is not stand_ins.zero_grad.__code__:
        tracked = tx.output.side_effects.id_to_variable
        if id(python_object(variable)) in stale or any(tracked.get(key) is variable.unwrap() for key in stale):
            end_graph("the learning rate is read after scheduler.step()", "Read it last, or outside the step.")
    push(tx, variable)


def _reads_pending_change(tx: Any, scheduler: LRScheduler) -> bool:
    """Python-side changes are replayed after the deferred call, so it must not be able to see any of them."""
    effects, optimizer = tx.output.side_effects, scheduler.optimizer
    changed = {
        key
        for key, variable in effects.id_to_variable.items()
        if not isinstance(variable, TensorVariable)
        and not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
        and effects.is_modified(variable)
    }
    if _runs_user_code(scheduler):
        return bool(changed - set(map(id, [optimizer, optimizer.state, *optimizer.state.values()])))
    return bool(changed & set(map(id, [scheduler, *optimizer.param_groups])))


def _runs_user_code(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_runs_user_code, value))
    if isinstance(value, LRScheduler):
        return type(value).__module__ != LRScheduler.__module__ or _runs_user_code(list(vars(value).values()))
    return callable(value)


@torch.compiler.disable
def _step(scheduler: LRScheduler, optimizer_stepped: bool) -> None:
    if optimizer_stepped:  # or the scheduler warns that it was called first
        note_step(scheduler.optimizer)
    scheduler.step()
