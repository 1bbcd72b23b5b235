"""A text for a user's function that is the same in every process, and that changes if its behaviour may change.

It covers the function's code and everything that the code names: defaults, closures, globals and helper functions.
"""

from __future__ import annotations

import dis
import enum
import sys
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from lowtide.compat.schemas import OpOverloadPacket, overload_of

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device)
# These change only with a version, which whoever stores a fingerprint must store too.
_LIBRARIES = {"lowtide", "torch", "sympy", *sys.stdlib_module_names} - {"__main__"}


class OpaqueError(Exception):
    """The object may hold state that no text shows, as an instance of a user's class may."""


def text_of(thing: Any, names: tuple[str, ...] = (), around: tuple[int, ...] = ()) -> str:
    """`names` are the attributes that may be read from a module. `around` are the ids of what contains `thing`."""
    if type(thing) in _PLAIN or (isinstance(thing, enum.Enum) and _is_a_librarys(type(thing).__module__)):
        return repr(thing)
    if id(thing) in around:
        return f"<outer {around.index(id(thing))}>"
    if op := thing if isinstance(thing, OpOverloadPacket) else overload_of(thing):
        return f"<op {op}>"
    if isinstance(thing, ModuleType) and _is_a_librarys(thing.__name__):
        return f"<module {thing.__name__}>"
    if _is_a_librarys_callable(thing):
        return f"<{thing.__module__}.{thing.__qualname__}>"
    names = _names_in(thing.__code__) if isinstance(thing, FunctionType) else names
    parts = [text_of(part, names, (*around, id(thing))) for part in _parts(thing, names)]
    return f"{type(thing).__name__}({', '.join(sorted(parts) if isinstance(thing, (set, frozenset)) else parts)})"


def _parts(thing: Any, names: tuple[str, ...]) -> Iterator[Any]:
    if type(thing) in (tuple, list, set, frozenset):
        yield from thing
    elif type(thing) is dict:
        yield from thing.items()
    elif isinstance(thing, partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, CodeType):
        if any(x.opname == "IMPORT_NAME" and not _is_a_librarys(x.argval) for x in dis.get_instructions(thing)):
            raise OpaqueError(thing)  # the module is in no namespace that could be read here
        yield from (thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames, thing.co_freevars)
        yield getattr(thing, "co_exceptiontable", None)
    elif isinstance(thing, FunctionType):
        yield from (thing.__code__, thing.__defaults__, thing.__kwdefaults__, *_cells(thing))
        if not _is_a_librarys(thing.__globals__.get("__name__")):
            yield from ((name, thing.__globals__[name]) for name in names if name in thing.__globals__)
    elif isinstance(thing, ModuleType):
        yield from ((name, vars(thing)[name]) for name in names if name in vars(thing))
    else:
        raise OpaqueError(type(thing))


def _cells(function: FunctionType) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError as error:  # a variable that has no value yet
        raise OpaqueError(function) from error


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_a_librarys_callable(thing: Any) -> bool:
    """A closure is not one, since it may wrap the user's code."""
    is_named = isinstance(thing, (type, FunctionType, BuiltinFunctionType)) and not getattr(thing, "__closure__", None)
    return is_named and _is_a_librarys(thing.__module__)


def _is_a_librarys(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
