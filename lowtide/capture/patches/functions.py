"""Custom `autograd.Function`s. A described one becomes an op. Dynamo traces the backward of any other once, without
gradients, and these keep it right with them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
    VariableTracker,
)
from torch._dynamo.variables.ctx_manager import GradModeVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.fx import Node

from lowtide.capture.described import Description, described
from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, end_graph, intercepts, notes
from lowtide.compat.dynamo_graphs import example_of
from lowtide.compat.functions import drop_grad_switches, note_if_once_differentiable


@dataclass
class _Backward:
    is_being_traced: bool = False
    modes: list[Node] = field(default_factory=list)  # what each open context has to restore


@intercepts(AutogradFunctionApplyVariable, "trace_backward_graph", Reach.BACKWARD)
def _noting_backward(trace: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    backward = notes(tx.output, _Backward)
    backward.is_being_traced = True
    try:
        traced = trace(function, tx, *args, **kwargs)
    finally:
        backward.is_being_traced = False
    drop_grad_switches(traced[2])  # now, since a backward in the same graph is traced through it
    note_if_once_differentiable(function.bwd_fn, traced[2])
    return traced


@intercepts(AutogradFunctionVariable, "call_apply", Reach.BACKWARD)
def _apply(apply: Any, function: Any, tx: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Of a function inside a backward, Dynamo would keep only the forward, whose own derivative may be another."""
    if notes(tx.output, _Backward).is_being_traced:
        end_graph("a custom function's backward applies a custom function", "Use plain operators in that backward.")
    description = None if kwargs else described.get(function.fn_cls)
    return (description and _as_described(description, tx, args)) or apply(function, tx, args, kwargs)


def _as_described(description: Description, tx: Any, args: Arguments) -> VariableTracker | None:
    """None for a call that the description does not cover."""
    given = [each.realize() for each in args]
    tensors = [each for each in given if type(each) is TensorVariable]
    if not tensors or not all(type(each) is TensorVariable or each.is_python_constant() for each in given):
        return None
    examples = [example_of(x.as_proxy().node) if type(x) is TensorVariable else x.as_python_constant() for x in given]
    if not description.when(*examples):
        return None
    with tx.fake_mode:
        form = description.form_of(examples)
    result = TorchInGraphFunctionVariable(form.op).call_function(tx, [*tensors], {})
    if not form.is_several:
        return result
    made = iter(result.items if sum(form.present) > 1 else [result])  # type: ignore[attr-defined]
    return TupleVariable([next(made) if present else ConstantVariable.create(None) for present in form.present])


@intercepts(GradModeVariable, "enter", Reach.BACKWARD)
def _entering(enter: Any, context: Any, tx: Any) -> Any:
    """Dynamo would leave out a `no_grad`, as having no effect."""
    if (backward := notes(tx.output, _Backward)).is_being_traced:
        backward.modes.append(tx.output.create_node("call_function", torch.is_grad_enabled, (), {}))
        tx.output.create_node("call_function", torch._C._set_grad_enabled, tuple(context.target_values), {})
    return enter(context, tx)


@intercepts(GradModeVariable, "exit", Reach.BACKWARD)
def _leaving(leave: Any, context: Any, tx: Any, *args: Any) -> Any:
    result = leave(context, tx, *args)
    if (backward := notes(tx.output, _Backward)).is_being_traced and backward.modes:
        tx.output.create_node("call_function", torch._C._set_grad_enabled, (backward.modes.pop(),), {})
    return result
