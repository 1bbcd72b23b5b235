"""A call of any Python function on symbolic numbers, as a symbolic number.

sympy knows few of Python's functions, and rearranges those that it knows. This leaves a call as it was written. A guard
on its result makes the same call, so it takes the branch that eager takes, to the last bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import sympy
from torch import SymFloat, SymInt, Tensor
from torch._dynamo.source import TensorPropertySource
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

Function = Callable[..., Any]

# How a call can end. The position is its outcome.
_OUTCOMES = (ZeroDivisionError, OverflowError, ValueError, complex, object)


def has_changing_number(numbers: Sequence[Any]) -> bool:
    """Whether all are numbers that are known before the graph runs, and one depends on more than tensors' sizes."""
    nodes = [number.node for number in numbers if isinstance(number, SymInt | SymFloat)]
    if not all(type(number) in (int, float, SymInt, SymFloat) for number in numbers):
        return False
    if any(node.hint is None for node in nodes):
        return False
    sources = [node.shape_env.var_to_sources.get(symbol, ()) for node in nodes for symbol in node.expr.free_symbols]
    return any(not any(isinstance(source, TensorPropertySource) for source in each) for each in sources)


def present_values(numbers: Sequence[Any]) -> list[Any]:
    return [number.node.pytype(number.node.hint) if _is_symbolic(number) else number for number in numbers]


def value(function: Function, *numbers: Any) -> float:
    """NaN if there is none, since a guard must not raise."""
    try:
        return float(function(*numbers))
    except (ArithmeticError, TypeError, ValueError):
        return math.nan


def outcome(function: Function, *numbers: Any) -> float:
    """Tells the errors apart from each other, and from a result."""
    try:
        result = function(*numbers)
    except (ArithmeticError, ValueError) as error:
        result = error
    return float(next(index for index, kind in enumerate(_OUTCOMES) if isinstance(result, kind)))


def symbolic(judge: Function, function: Function, numbers: Sequence[Any]) -> SymFloat:
    """`judge(function, *numbers)`, where `judge` is `value` or `outcome`. There are one or two numbers."""
    shape_env = next(number.node.shape_env for number in numbers if _is_symbolic(number))
    operands = [number.node.expr if _is_symbolic(number) else sympy.sympify(number) for number in numbers]
    expression = _opaque(judge, function, len(numbers))(*operands)
    return SymFloat(SymNode(expression, shape_env, float, judge(function, *present_values(numbers))))


def assume_same(number: SymFloat) -> None:
    """Make Dynamo check at every call that the number has its present value."""
    bool(number == number.node.hint)


def is_being_traced() -> bool:
    return get_proxy_mode() is not None


def number_in(scale: Any) -> Any:
    """Its value, without a guard. In a run on tensors without data, any number does."""
    if isinstance(scale, Tensor):
        return 1 if is_fake(scale) or scale.is_meta else scale.item()
    return 1 if _is_symbolic(scale) else scale


def _is_symbolic(number: Any) -> bool:
    return isinstance(number, SymInt | SymFloat)


@cache
def _opaque(judge: Function, function: Function, arity: int) -> Any:
    def evaluate(_: Any, *operands: Any) -> Any:
        if not all(operand.is_Number for operand in operands):
            return None
        result = judge(function, *map(_plain, operands))
        return sympy.Float(result) if math.isfinite(result) else None

    def in_a_guard(call: Any, printer: Any) -> str:
        operands = [_literal(operand) if operand.is_Number else printer.doprint(operand) for operand in call.args]
        return f"{_reference(judge)}({_reference(function)}, {', '.join(operands)})"

    members = {
        "eval": classmethod(evaluate),
        "is_real": True,
        "_torch_sympystr": in_a_guard,
        "_torch_handler_name": "tan" if arity == 1 else "pow",  # torch assumes no bounds on the results of these
    }
    return type(f"{judge.__name__}_of_{function.__module__}_{function.__name__}", (sympy.Function,), members)


def _plain(number: sympy.Number) -> float:
    return int(number) if number.is_Integer else float(number)


def _literal(number: sympy.Number) -> str:
    return repr(_plain(number)) if number.is_finite else f"float('{float(number)}')"


def _reference(function: Function) -> str:
    return f"__import__('sys').modules['{function.__module__}'].{function.__name__}"
