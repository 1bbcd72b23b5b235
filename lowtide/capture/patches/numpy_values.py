"""NumPy's work is done by NumPy. Dynamo would imitate it with tensors, which have other types and other random numbers.

An array is opaque, so using one ends the graph. A scalar is traced as a number, and keeps its type: NumPy folds what is
constant, and a scalar that changes becomes an input of the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import config
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, compare_op_handlers, supported_comparison_ops
from torch._dynamo.utils import common_constant_types, np
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    LazyVariableTracker,
    NumpyVariable,
    SymNodeVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import get_np_to_tnp_map

from lowtide.capture.patches.intercept import (
    Arguments,
    Keywords,
    Reach,
    end_graph,
    intercepts,
    notes,
    python_function,
    python_object,
)
from lowtide.patching import declare

_NUMBERS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"} if np else set()
_OPAQUE = (np.ndarray, np.generic) if np else ()
# Python's arithmetic gives the same values as theirs.
_LIKE_PYTHONS = (np.float64, np.int64, np.bool_) if np else ()
_DESCRIBING_TYPES = (np.finfo, np.iinfo, np.issubdtype) if np else ()
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", *(f"i{name}" for name in _BINARY))
_ARITHMETIC = {abs, pow, divmod, min, max, *(getattr(operator, f"__{name}__") for name in (*_BINARY, *_OTHERS))}
_INFERRING_TYPES = (torch.tensor, torch.as_tensor, torch.asarray)


@dataclass
class _Symbolic:
    kinds: dict[Any, type] = field(default_factory=dict)  # NumPy's type for each node that stands for a scalar


@contextmanager
def scalars_as_constants() -> Iterator[None]:
    added = _NUMBERS - common_constant_types
    common_constant_types.update(added)
    try:
        yield
    finally:
        common_constant_types.difference_update(added)


@intercepts(ConstantVariable, "__init__", Reach.BACKWARD)
def _keep_type(initialize: Any, constant: Any, value: Any, **kwargs: Any) -> None:
    initialize(constant, value, **kwargs)
    constant.value = value


@intercepts(ConstantVariable, "as_proxy", Reach.BACKWARD)
def _as_operand(as_proxy: Any, constant: Any) -> Any:
    return constant.value.item() if type(constant.value) in _NUMBERS else as_proxy(constant)


@intercepts(VariableBuilder, "_wrap", Reach.BACKWARD)
def _wrap(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    if type(value) not in _NUMBERS:
        return builder.wrap_user_defined(value) if issubclass(type(value), _OPAQUE) else wrap(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    source = CallFunctionNoArgsSource(AttrSource(builder.source, "item"))
    number = VariableBuilder(builder.tx, source)(value.item()).realize()
    if not isinstance(number, SymNodeVariable):
        return ConstantVariable(value, source=builder.source)
    notes(builder.tx.output, _Symbolic).kinds[number.as_proxy().node] = type(value)
    return number


@intercepts(NumpyVariable, "call_function", Reach.BACKWARD)
def _call_numpy(call: Any, function: Any, tx: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if function.value in _DESCRIBING_TYPES:
        with config.patch(trace_numpy=True):
            return call(function, tx, args, kwargs)
    twin = get_np_to_tnp_map().get(function.value)  # torch imitates only the functions that do no input or output
    is_pure = isinstance(function.value, np.ufunc) or (twin and twin.__module__ != "torch._numpy.random")
    return _folded(function.value, args, kwargs) if is_pure else _end()


def _folded(function: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    with suppress(Exception):  # an operand is not constant, or the call raises when it runs as written
        keywords = {name: each.as_python_constant() for name, each in kwargs.items()}
        result = function(*(each.as_python_constant() for each in args), **keywords)
        if ConstantVariable.is_literal(result):
            return ConstantVariable.create(result)
    return _end()


@intercepts(BuiltinVariable, "call_function", Reach.BACKWARD)
def _call_builtin(call: Any, builtin: Any, tx: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    function = builtin.fn
    if function in (isinstance, type) and args and (kind := _symbolic_kind(tx, args[0])):
        return ConstantVariable(issubclass(kind, args[1].as_python_constant())) if function is isinstance else _end()
    if function not in _ARITHMETIC or not any(_kind(tx, each) for each in args):
        return call(builtin, tx, args, kwargs)
    if all(each.is_python_constant() for each in args):
        return _folded(function, args, kwargs)
    result = call(builtin, tx, args, kwargs)
    if type(result) is SymNodeVariable:
        kind = type(function(*((_kind(tx, each) or each.python_type())(1) for each in args)))
        if kind in _LIKE_PYTHONS:
            notes(tx.output, _Symbolic).kinds[result.as_proxy().node] = kind
        elif kind in _NUMBERS:
            _end()
    return result


def _compare(comparison: Any, tx: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Dynamo's own table holds methods that were bound before the wrapper above was installed."""
    return BuiltinVariable(comparison).call_function(tx, args, kwargs)


_COMPARISONS = {sign: partial(_compare, comparison) for sign, comparison in supported_comparison_ops.items()}
declare("compare_op_handlers", partial(mock.patch.dict, compare_op_handlers, _COMPARISONS))


@intercepts(InstructionTranslatorBase, "_load_attr", Reach.BACKWARD)
def _load_attribute(load: Any, tx: Any, name: str) -> None:
    if _symbolic_kind(tx, tx.stack[-1]):
        _end()
    load(tx, name)


@intercepts(InstructionTranslatorBase, "call_function", Reach.BACKWARD)
def _make_tensor(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    """`torch.tensor` takes its type from a scalar."""
    function = python_function(callee)[0]
    if len(args) == 1 and "dtype" not in kwargs and any(function is each for each in _INFERRING_TYPES):
        if kind := _kind(tx, args[0]):
            kwargs = {**kwargs, "dtype": ConstantVariable(getattr(torch, np.dtype(kind).name))}
        elif _holds_a_scalar(tx, args[0]):
            _end()
    call(tx, callee, args, kwargs)


@intercepts(PyCodegen, "__call__", Reach.BACKWARD)
def _rebuild(generate: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    is_unseen = issubclass(type(value), LazyVariableTracker) and not value.is_realized()
    if is_unseen or not (kind := _symbolic_kind(codegen.tx, value)):
        generate(codegen, value, *args, **kwargs)
        return
    codegen.add_push_null(lambda: codegen.load_import_from("numpy", kind.__name__))
    codegen.clear_tos()
    generate(codegen, value, *args, **kwargs)
    codegen.call_function(1, False)
    codegen.clear_tos()


def _kind(tx: Any, variable: Any) -> Any:
    """NumPy's type, if `variable` is one of its scalars."""
    kind = type(python_object(variable))
    return kind if kind in _NUMBERS and variable.is_python_constant() else _symbolic_kind(tx, variable)


def _symbolic_kind(tx: Any, variable: Any) -> Any:
    if issubclass(type(variable), LazyVariableTracker):
        is_worth_a_look = variable.is_realized() or type(python_object(variable)) in _NUMBERS
        variable = variable.realize() if is_worth_a_look else None
    if type(variable) is not SymNodeVariable:
        return None
    return notes(tx.output, _Symbolic).kinds.get(variable.as_proxy().node)


def _holds_a_scalar(tx: Any, variable: Any) -> bool:
    items = vars(variable.realize()).get("items")
    return isinstance(items, list) and any(_kind(tx, each) or _holds_a_scalar(tx, each) for each in items)


def _end() -> NoReturn:
    end_graph("NumPy runs between graphs", "Use torch or math here.")
