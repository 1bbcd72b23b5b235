"""Lets checkpointed code set an attribute and restore it, as a context variable does around a layer.

Dynamo refuses any such write, because eager repeats it in backward and a compiled graph does not. One that is undone
before the checkpoint ends leaves nothing to repeat.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from lowtide.capture.patches.intercept import Reach, end_graph, intercepts, notes


@dataclass
class _Checkpoints:
    # For each checkpoint that is being traced, what the attributes that it wrote were before.
    open: list[dict[tuple[VariableTracker, str], VariableTracker]] = field(default_factory=list)
    is_storing: bool = False


@intercepts(CheckpointHigherOrderVariable, "_call_function", Reach.BACKWARD)
def _leaving_no_trace(call: Any, checkpoint: Any, tx: InstructionTranslatorBase, *args: Any, **kwargs: Any) -> Any:
    state = notes(tx.output, _Checkpoints)
    state.open.append({})
    try:
        result = call(checkpoint, tx, *args, **kwargs)
    finally:
        written = state.open.pop()
    for (owner, name), before in written.items():
        if not _is_same(before, tx.output.side_effects.load_attr(owner, name, deleted_ok=True)):
            end_graph(f"checkpointed code changes the attribute {name}", "change it outside the checkpoint")
    return result


@intercepts(SideEffects, "store_attr", Reach.BACKWARD)
def _noting_the_old_value(store: Any, effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    output = effects.output_graph_weakref()
    state = notes(output, _Checkpoints)
    is_plain = type(owner) is UserDefinedObjectVariable and isinstance(owner.mutation_type, AttributeMutationExisting)
    if not (state.open and is_plain and name in getattr(owner.value, "__dict__", ())):
        return store(effects, owner, name, *args, **kwargs)
    if (owner, name) not in state.open[-1]:
        tx, arguments = output.current_tx, [owner, ConstantVariable.create(name)]
        state.open[-1][owner, name] = VariableTracker.build(tx, getattr).call_function(tx, arguments, {})
    state.is_storing = True
    try:
        return store(effects, owner, name, *args, **kwargs)
    finally:
        state.is_storing = False


@intercepts(SideEffects, "check_allowed_side_effect", Reach.BACKWARD)
def _unless_noted(check: Any, effects: Any, owner: Any) -> Any:
    return notes(effects.output_graph_weakref(), _Checkpoints).is_storing or check(effects, owner)


def _is_same(before: VariableTracker, after: VariableTracker) -> bool:
    before, after = before.realize(), after.realize()
    are_constants = before.is_python_constant() and after.is_python_constant()
    return before is after or (are_constants and before.as_python_constant() is after.as_python_constant())
