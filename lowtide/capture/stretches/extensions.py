"""Finds code that could call a C extension unseen. The profiling hook sees only Python's calls of plain C functions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FrameType, MethodWrapperType
from typing import Any

from lowtide.compat.unfilled import needs_earlier_ops

# These call a function from C.
_CALLERS = {"map", "starmap", "partial", "reduce", "filter"}
# Their C code reaches a tensor only through calls that the recorder sees.
_KNOWN = {"torch", "numpy", "lowtide", *sys.stdlib_module_names}
# A table of kernels is short, and a list of weights is long.
_MOST_ITEMS = 32


def hides_an_extension(frame: FrameType) -> bool:
    """It goes by what the code names: its variables, and their attributes and items."""
    if _is_known(frame.f_globals.get("__name__", "")):
        return False
    names = frame.f_code.co_names
    variables = [*frame.f_locals.values(), *(frame.f_globals[name] for name in names if name in frame.f_globals)]
    hands_on = not _CALLERS.isdisjoint(names)
    return any(_is_hidden(each, is_handed_on=hands_on) for value in variables for each in _reached(value, names))


def _reached(value: Any, names: tuple[str, ...], depth: int = 2) -> Iterator[Any]:
    yield value
    inner: Iterable[Any] = ()
    if type(value) in (list, tuple, dict):
        inner = islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
    elif not _is_known(value.__name__ if inspect.ismodule(value) else type(value).__module__):
        attributes = getattr(value, "__dict__", {})
        inner = (attributes[name] for name in names if name in attributes)
    for each in inner if depth else ():
        yield from _reached(each, names, depth - 1)


def _is_hidden(function: Any, *, is_handed_on: bool) -> bool:
    if isinstance(function, partial):
        return _is_hidden(function.func, is_handed_on=True)
    if inspect.isbuiltin(function):
        return is_handed_on and needs_earlier_ops(function)
    if not callable(function) or inspect.isclass(function) or _is_known(type(function).__module__):
        return False
    return isinstance(function.__call__, MethodWrapperType)  # such as Cython's and nanobind's functions


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN
