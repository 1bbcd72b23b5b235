"""Arithmetic on a rate or a counter. Dynamo would make the number a constant for most functions, or lose an error."""

from __future__ import annotations

import inspect
import math
import operator
from typing import Any

from torch._dynamo.exc import raise_observed_exception
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable, VariableTracker
from torch._dynamo.variables.misc import StringFormatVariable

from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, intercepts, is_under_handler, python_object
from lowtide.compat.arithmetic import assume_same, has_changing_number, outcome, present_values, symbolic, value

# The plain form of each in-place operator, which is the same for numbers.
_OPERATORS = {
    getattr(operator, f"i{name}"): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
}
_FUNCTIONS = {
    *_OPERATORS.values(),
    *filter(inspect.isbuiltin, vars(math).values()),
    *(operator.neg, operator.pos, abs, min, max, pow, round),
}


@intercepts(BuiltinVariable, "call_function")
def _call_builtin(call: Any, builtin: Any, tx: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    result = traced_arithmetic(tx, builtin.fn, args, kwargs)
    return call(builtin, tx, args, kwargs) if result is None else result


@intercepts(InstructionTranslatorBase, "_format_value", Reach.BACKWARD)
def _format_after_the_graph(format_value: Any, tx: Any, spec: Any, flags: int) -> None:
    """For `f"{rate:.3f}"`, Dynamo would give the number itself, or format its text."""
    number = tx.stack[-1]
    if _may_be_number(number) and has_changing_number([_number(number)]):
        conversion = ("", "!s", "!r", "!a")[flags & 3]
        template = f"{{{conversion}:{spec.as_python_constant()}}}"
        tx.stack[-1] = StringFormatVariable.create(template, [number.realize()], {})
    else:
        format_value(tx, spec, flags)


def traced_arithmetic(tx: Any, function: Any, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    """The call's result, or None to leave it to Dynamo, which does well with integers."""
    if kwargs or len(args) > 2 or not inspect.isbuiltin(function):
        return None
    function = _OPERATORS.get(function, function)
    if function not in _FUNCTIONS:
        return None
    if not all(map(_may_be_number, args)) or not has_changing_number(numbers := list(map(_number, args))):
        return None
    try:
        result = function(*present_values(numbers))
    except TypeError:
        return None
    except (ArithmeticError, ValueError) as error:
        assume_same(symbolic(outcome, function, numbers))
        raise_observed_exception(type(error), tx, args=[str(error)])
    if is_under_handler(tx):  # a later call that raises must be traced again, into the handler
        assume_same(symbolic(outcome, function, numbers))
    if type(result) is bool:
        assume_same(symbolic(value, function, numbers))
        return ConstantVariable.create(result)
    picks_among_floats = function in (min, max) and float in map(type, present_values(numbers))
    if type(result) is not float and not picks_among_floats:
        return None
    proxy = tx.output.create_proxy("call_function", function, tuple(arg.as_proxy() for arg in args), {})
    return SymNodeVariable.create(tx, proxy, symbolic(value, function, numbers))


def _may_be_number(variable: Any) -> bool:
    """It adds no guard on a variable that Dynamo has not looked at yet."""
    is_symbolic = variable.is_realized() and isinstance(variable.unwrap(), SymNodeVariable)
    return is_symbolic or type(python_object(variable)) in (int, float)


def _number(variable: Any) -> Any:
    variable = variable.realize()
    return variable.sym_num if isinstance(variable, SymNodeVariable) else python_object(variable)
