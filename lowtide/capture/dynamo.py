"""`torch.compile` with lowtide's backend and settings, apart from every other use of it in the process."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from lowtide.capture.backend import Backend
from lowtide.compat.dynamo import settings_patcher
from lowtide.options import Options

_serial = itertools.count()


def compile_callable(function: Callable[..., Any], options: Options, *, whole: bool = False) -> Callable[..., Any]:
    """With `whole`, a graph break is an error."""
    compiled = torch.compile(_own_entry(function), backend=Backend(options), fullgraph=whole)
    apply_settings = settings_patcher()

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            return function(*args, **kwargs)
        restore = apply_settings()
        try:
            return compiled(*args, **kwargs)
        finally:
            restore()

    return run


def _own_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps compiled code and seen shapes per code object, which all models of one class would share."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"lowtide_{next(_serial)}")
    return FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=entry.__closure__)
