"""Traces an optimizer as plain Python, bypassing the wrappers in which torch deliberately breaks the graph."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from torch._dynamo import guards
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch.optim import Optimizer, lr_scheduler

from lowtide.capture import stand_ins
from lowtide.capture.offloading import place_where_they_are
from lowtide.capture.patches.intercept import (
    Arguments,
    Keywords,
    held,
    inline,
    intercepts,
    notes,
    options_of_step,
    python_function,
    python_object,
    restart,
    take_apart,
)
from lowtide.capture.patches.new_state import create_state
from lowtide.compat.optimizers import stock
from lowtide.compat.symbolic import undisturbed
from lowtide.runtime.optimizers import meet, offloaded, weights_of

_HOOKED = Optimizer.profile_hook_step(len).__code__
_IN_GRAD_MODE = stock._use_grad_for_differentiable(len).__code__
# The lists of tensors that torch's fused updates take.
_GRADIENTS = ("grads", "d_p_list")
_UPDATED = ("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "momentum_buffer_list", "state_sums")


@dataclass
class _Steps:
    depth: int = 0  # a step may call its base class's


@intercepts(VariableBuilder, "_wrap")
def _wrap(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    if not isinstance(value, Optimizer):
        return wrap(builder, value)
    if meet(value):
        with undisturbed():  # before its state is made
            place_where_they_are(weights_of(value), options_of_step(), trains=True)
    # Dynamo's own model of an optimizer reads the real `.grad`, which a traced backward has not filled.
    return builder.wrap_user_defined(value)


@intercepts(guards, "match_on_id_for_tensor")
def _gradients_are_new_each_step(by_identity: Any, guard: Any) -> bool:
    # Dynamo guards by identity on a parameter that it first meets as a key of the state. It would do the same for the
    # gradient, which is a new tensor at each step.
    return by_identity(guard) and not guard.name.endswith(".grad")


@intercepts(InstructionTranslatorBase, "call_function")
def _call_function(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    function, bound = python_function(callee)
    if (
        inspect.isfunction(function)
        and (result := _replaced(tx, callee, function, [*bound, *args], kwargs)) is not None
    ):
        tx.push(result)
    else:
        call(tx, callee, args, kwargs)


def _replaced(tx: Any, callee: Any, function: Any, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    if function.__code__ is _HOOKED:
        return _hooked_step(tx, function.__wrapped__, args, kwargs)
    if function.__code__ is _IN_GRAD_MODE:
        return inline(tx, stand_ins.step_in_grad_mode, [held(tx, function.__wrapped__), *args], kwargs)
    if function.__code__.co_filename == lr_scheduler.__file__ and hasattr(function, "_wrapped_by_lr_sched"):
        return _watched_step(tx, callee, function, args, kwargs)
    if function is Optimizer.zero_grad:
        return inline(tx, stand_ins.zero_grad, args, kwargs)
    if not (function.__module__ or "").startswith("torch.optim."):
        return None
    if function.__name__ == "_init_group":
        create_state(tx, inspect.unwrap(function), args)
        return inline(tx, inspect.unwrap(function), args, kwargs)
    unscales = any(name in kwargs and kwargs[name].is_tensor() for name in ("grad_scale", "found_inf"))
    return _stock_update(tx, inspect.unwrap(function), args, kwargs) if "foreach" in kwargs and not unscales else None


def _hooked_step(tx: Any, step: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    steps = notes(tx.output, _Steps)
    moves_state = ConstantVariable.create(not steps.depth and python_object(args[0]) in offloaded)
    steps.depth += 1
    try:
        return inline(tx, stand_ins.step_with_hooks, [held(tx, step), moves_state, *args], kwargs)
    except (Unsupported, UserError):
        # A closure holds the model, which Dynamo must still compile.
        has_closure = not all(each.is_constant_none() for each in (*args[1:], *kwargs.values()))
        if not has_closure and isinstance(optimizer := python_object(args[0]), Optimizer) and take_apart(optimizer):
            restart(tx, "an optimizer's update is not one graph")
        raise
    finally:
        steps.depth -= 1


def _watched_step(tx: Any, callee: Any, wrapper: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Trace through the closure that a scheduler puts in place of its optimizer's `step` to note each call."""
    optimizer = inspect.getclosurevars(wrapper).nonlocals["opt_ref"]()
    install_guard(callee.source.make_guard(GuardBuilder.ID_MATCH))
    owner = tx.output.side_effects.id_to_variable.get(id(optimizer)) or held(tx, optimizer)
    return inline(tx, stand_ins.step_and_note, [held(tx, wrapper.__wrapped__), owner, *args], kwargs)


def _stock_update(tx: Any, function: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Trace a function such as `torch.optim.adam.adam` one parameter at a time, counting steps in float64.

    Eager takes its bias corrections from a Python float. In float32, `1 - 0.999 ** step` keeps four digits. A fused
    kernel works on 16-bit weights in float32, and rounds only what it stores.
    """
    # RAdam and ASGD branch on a tensor, but their capturable forms use `where` instead.
    choices = {"foreach": False, "fused": False, "capturable": function.__name__ in ("radam", "asgd")}
    call = inspect.signature(function).bind(*args, **kwargs)
    is_fused = "fused" in call.arguments and bool(call.arguments["fused"].as_python_constant())
    narrow = {name: call.arguments[name] for name in (*_GRADIENTS, *_UPDATED) if is_fused and name in call.arguments}
    call.arguments.update({name: inline(tx, stand_ins.in_float32, [tensors], {}) for name, tensors in narrow.items()})
    for name in choices.keys() & call.signature.parameters.keys():
        call.arguments[name] = ConstantVariable.create(choices[name])
    if (steps := call.arguments.get("state_steps")) is not None:
        call.arguments["state_steps"] = wide = inline(tx, stand_ins.widened, [steps], {})
    result = inline(tx, function, list(call.args), call.kwargs)
    if steps is not None:
        inline(tx, stand_ins.copy_each, [steps, wide], {})
    for name in (name for name in _UPDATED if name in narrow):
        inline(tx, stand_ins.round_into, [narrow[name], call.arguments[name], narrow["params"]], {})
    return result
