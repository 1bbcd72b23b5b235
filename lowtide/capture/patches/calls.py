"""Expands operator calls that would make a changing number a constant, or make all parameters wait for each other."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ListVariable, SymNodeVariable, TensorVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy

from lowtide.capture import stand_ins
from lowtide.capture.patches.arithmetic import traced_arithmetic
from lowtide.capture.patches.inputs import same_layout
from lowtide.capture.patches.intercept import Arguments, Keywords, inline, intercepts, python_function

_FOREACH = "_foreach_"


@intercepts(InstructionTranslatorBase, "call_function")
def _call_function(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    if (result := _operator_call(tx, python_function(callee)[0], args, kwargs)) is None:
        call(tx, callee, args, kwargs)
    else:
        tx.push(result)


@intercepts(TensorVariable, "call_method")
def _call_method(call: Any, tensor: Any, tx: Any, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if name.removesuffix("_") not in stand_ins.SCALED:
        return call(tensor, tx, name, args, kwargs)
    if (result := _scaled_call(tx, name, [tensor, *args], kwargs)) is not None:
        return result
    with config.patch(enable_dynamo_decompositions=False):  # they lead to operators that only Inductor has
        return call(tensor, tx, name, args, kwargs)


def _operator_call(tx: Any, function: Any, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    name = function.__name__ if inspect.isbuiltin(function) else ""
    if not name or vars(torch).get(name) is not function:
        return traced_arithmetic(tx, function, args, kwargs) if vars(math).get(name) is function else None
    if name.startswith(_FOREACH):
        return _unrolled(tx, name.removeprefix(_FOREACH), args, kwargs)
    return _scaled_call(tx, name, args, kwargs)


def _scaled_call(tx: Any, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    """Replace `a.add_(b, alpha=s)` and the like if `s` varies, since `alpha` must be a constant."""
    if (formula := stand_ins.SCALED.get(name.removesuffix("_"))) is None:
        return None
    named = {key: each for key, each in kwargs.items() if key != "out"}
    try:
        *operands, scale = inspect.signature(formula).bind(*args, **named).arguments.values()
    except TypeError:
        return None
    if name.removesuffix("_") != "lerp" and not kwargs.keys() & {"alpha", "value"}:  # as in the old `a.add_(s, b)`
        *operands, scale = operands[0], *operands[2:], scale, operands[1]
    varies = isinstance(scale, SymNodeVariable) or (isinstance(scale, TensorVariable) and not name.startswith("lerp"))
    if not varies:
        return None
    proxies = tuple(each.as_proxy() for each in (*operands, scale))
    out = {"out": kwargs["out"].as_proxy()} if "out" in kwargs and kwargs["out"].is_tensor() else {}
    if out and not same_layout(_example(out["out"]), _example(proxies[0])):  # it may be resized
        return None
    result = wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", stand_ins.scaled, proxies, {"name": name, **out})
    )
    if name.endswith("_"):
        operands[0].synchronize_attributes(tx)  # it may have come to need a gradient
    return result


def _example(proxy: Any) -> Any:
    return proxy.node.meta["example_value"]


def _unrolled(tx: Any, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    """Expand a foreach call into one call per tensor. Otherwise every update would wait for every gradient."""
    base, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    if base in ("addcmul", "addcdiv") and len(args) == 4:
        if isinstance(args[3], TensorVariable):  # one scale per tensor, packed
            return None
        args, kwargs = args[:3], {"value": args[3]}
    method = stand_ins.FOREACH_METHODS.get(base, base) + suffix
    columns = [
        arg.items if isinstance(arg, ListVariable | TupleVariable) else None for arg in [*args, *kwargs.values()]
    ]
    lengths = {len(column) for column in columns if column is not None}
    if not args or columns[0] is None or len(lengths) != 1 or 0 in lengths or not hasattr(torch.Tensor, method):
        return None
    results = []
    for row in range(lengths.pop()):
        values = [arg if col is None else col[row] for arg, col in zip([*args, *kwargs.values()], columns, strict=True)]
        positional, keywords = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        if base == "norm":
            results.append(inline(tx, stand_ins.vector_norm, positional, keywords))
        else:
            results.append(positional[0].call_method(tx, method, positional[1:], keywords))
    return args[0] if suffix else ListVariable(results, mutation_type=ValueMutationNew())
