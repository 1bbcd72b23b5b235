"""Compiling a function, which may be a whole training step."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any
from weakref import WeakSet

import torch

from lowtide.capture.apart import UpdatesApart
from lowtide.capture.dynamo import compile_callable
from lowtide.capture.patches import tracing_steps
from lowtide.capture.patches.lapses import note_foreign_caller
from lowtide.options import Options

_compiled: WeakSet[Callable[..., Any]] = WeakSet()


def compile_function(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """The result is a plain function, so that it binds as a method and keeps the name and signature."""
    if isinstance(function, FunctionType) and function in _compiled:  # applying again replaces the options
        function = function.__wrapped__  # type: ignore[attr-defined]
    compiled, apart = compile_callable(function, options), UpdatesApart(options)

    @wraps(function, updated=("__dict__",) if isinstance(function, FunctionType) else ())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            note_foreign_caller()
            return function(*args, **kwargs)
        with tracing_steps(options, apart):
            return compiled(*args, **kwargs)

    _compiled.add(run)
    return run
