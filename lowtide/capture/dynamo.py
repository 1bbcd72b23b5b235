"""Calls `torch.compile` with lowtide's backend and settings, without affecting its other uses in the process."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from lowtide import patching
from lowtide.capture.backend import Backend
from lowtide.capture.fallbacks import Fallbacks, fall_back
from lowtide.capture.overrides import is_running_eagerly, running_eagerly
from lowtide.capture.patches import tracing_backward
from lowtide.capture.patches.distributions import prepare_torch_for_compiling
from lowtide.compat.dynamo import (
    TRACING_ERRORS,
    failed_before_running,
    stance_that_avoids_the_backend,
    what_disables_dynamo,
)
from lowtide.errors import survive
from lowtide.lazy.criteria import Criterion, not_following
from lowtide.libraries import load_integrations
from lowtide.options import Options
from lowtide.remarks import Refusal

_serial = itertools.count()


def compile_callable(function: Callable[..., Any], options: Options, *, whole: bool = False) -> Callable[..., Any]:
    """With `whole`, a graph break is an error."""
    prepare_torch_for_compiling()
    compiled = torch.compile(_own_entry(function), backend=Backend(options), fullgraph=whole)
    return supervised(function, compiled, options, whole=whole)


def supervised(
    function: Callable[..., Any], compiled: Callable[..., Any], options: Options, *, whole: bool
) -> Callable[..., Any]:
    """Runs `compiled` under lowtide's settings, or `function` with a report."""
    fallbacks = Fallbacks(options, getattr(function, "__code__", None))
    criterion = Criterion(function, options)

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            return function(*args, **kwargs)
        if records := criterion.records_in(args, kwargs):
            return criterion.follow(records, args, kwargs)
        if not is_running_eagerly():
            if setting := what_disables_dynamo():
                fall_back(Refusal("capture", f"{setting} disables compiling, so the code runs eagerly"), options)
                return function(*args, **kwargs)
            if stance := stance_that_avoids_the_backend():
                fallbacks.under_stance(stance)
        fallbacks.check_skipped()
        load_integrations(strict=options.strict)
        try:
            with tracing_backward(fallbacks), not_following():
                result = compiled(*args, **kwargs)
        except TRACING_ERRORS as error:
            if whole or not failed_before_running(error, patching.__file__):
                raise
            failure = error
        else:
            fallbacks.after_call()
            return result
        with running_eagerly():
            result = function(*args, **kwargs)  # if the fault is the user's, this raises it as eager does
        why = Refusal("capture", survive(failure, "tracing", "The code runs eagerly", strict=options.strict))
        announce = partial(fall_back, why, options, has_warned=True)
        compiled = _eagerly(function, announce)
        announce()
        return result

    return run


def _eagerly(function: Callable[..., Any], announce: Callable[[], None]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        announce()
        with running_eagerly():
            return function(*args, **kwargs)

    return run


def _own_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper of `function` with a code object of its own.

    Dynamo keeps compiled code and seen shapes for each code object, so all models of one class would otherwise share
    them.
    """

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"lowtide_{next(_serial)}")
    return FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=entry.__closure__)
