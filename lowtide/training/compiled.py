"""Keeps compiled code between calls, since conjugate gradients calls `accumulate` hundreds of times on one model."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from lowtide.capture.dynamo import compile_callable
from lowtide.capture.fallbacks import fall_back
from lowtide.capture.overrides import running_eagerly
from lowtide.compat.dynamo import TRACING_ERRORS
from lowtide.errors import survive
from lowtide.options import Options
from lowtide.remarks import Refusal

Step = Callable[..., Any]

_steps: WeakKeyDictionary[Any, dict[Hashable, Step]] = WeakKeyDictionary()


def kept(owner: Callable[..., Any], key: Hashable, make: Callable[[], Step]) -> Step:
    """The cached result of `make()` for this owner and key.

    The entry is dropped when the owner is collected, so the result must not refer to the owner.
    """
    steps = _steps.setdefault(owner if isinstance(owner, nn.Module) else code_of(owner), {})
    if key not in steps:
        steps[key] = make()
    return steps[key]


def code_of(function: Any) -> Any:
    """A cache key for `function` that stays the same when a lambda, bound method or partial is created again."""
    if isinstance(function, partial):
        return code_of(function.func)
    return getattr(function, "__code__", type(function))


class WholeOrEager:
    """Runs `function` as one graph, or else eagerly.

    Compiling it in pieces would not work, because a second derivative cannot pass through a compiled piece.
    """

    def __init__(self, function: Step, options: Options) -> None:
        self._function, self._options = function, options
        self._compiled = compile_callable(function, options, whole=True)
        self._refusal: Refusal | None = None

    def __call__(self, *args: Any) -> None:
        obstacle = None
        if self._refusal is None:
            try:
                self._compiled(*args)
                return
            except TRACING_ERRORS as error:  # raised before anything has run
                obstacle = getattr(error, "inner_exception", error)
        else:
            fall_back(self._refusal, self._options, has_warned=True)
        with running_eagerly():
            self._function(*args)
        if obstacle is not None:  # The eager run worked, so the tracing error was not a bug in the user's code.
            reason = survive(
                obstacle, "tracing a mini-batch", "accumulate runs it eagerly", strict=self._options.strict
            )
            self._refusal = Refusal("accumulate", reason, hint="the model and the loss must trace as one graph")
            fall_back(self._refusal, self._options, has_warned=True)
