"""`torch.compile` with lowtide's backend and settings, apart from every other use of it in the process."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from lowtide.capture.backend import Backend
from lowtide.capture.overrides import running_eagerly
from lowtide.capture.second_order import REASON, SecondOrderError
from lowtide.compat.dynamo import TRACING_ERRORS, failed_before_running
from lowtide.compat.steps import tracing_backward
from lowtide.compat.steps.loops import noting_breaks_in_loops
from lowtide.errors import survive
from lowtide.options import Options
from lowtide.report.record import Refusal, note_refusal

_serial = itertools.count()


def compile_callable(function: Callable[..., Any], options: Options, *, whole: bool = False) -> Callable[..., Any]:
    """With `whole`, a graph break is an error."""
    entry = _own_entry(function)
    compiled = torch.compile(entry, backend=Backend(options), fullgraph=whole)
    given_up: dict[str, str] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            return function(*args, **kwargs)
        try:
            with tracing_backward(), noting_breaks_in_loops(given_up):
                return compiled(*args, **kwargs)
        except TRACING_ERRORS as error:
            cause = getattr(error, "inner_exception", None)
            if not whole and isinstance(cause, SecondOrderError) and cause.code is entry.__code__:
                why = Refusal("capture", REASON, hint="write it with plain operators")
                compiled = partial(_run_eagerly, function, why)  # nothing has run yet
                return compiled(*args, **kwargs)
            if whole or not failed_before_running(error):
                raise
            failure = error
        finally:
            _note_loops(given_up)
        with running_eagerly():
            result = function(*args, **kwargs)  # if the fault is the user's, this raises it as eager does
        why = Refusal("capture", survive(failure, "tracing", "The code runs eagerly", strict=options.strict))
        compiled = partial(_run_eagerly, function, why)
        return result

    return run


def _note_loops(given_up: dict[str, str]) -> None:
    for source, name in given_up.items():
        reason = f"graph break inside a loop: {name} runs eagerly, and what it calls is compiled piece by piece"
        note_refusal(Refusal("capture", reason, source, "move the loop into a function of its own"))


def _run_eagerly(function: Callable[..., Any], why: Refusal, /, *args: Any, **kwargs: Any) -> Any:
    note_refusal(why)
    with running_eagerly():
        return function(*args, **kwargs)


def _own_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps compiled code and seen shapes per code object, which all models of one class would share."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"lowtide_{next(_serial)}")
    return FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=entry.__closure__)
