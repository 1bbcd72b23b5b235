"""State that torch keeps for the whole process, made to act on one thread."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from unittest import mock

import torch
from torch._dynamo import eval_frame
from torch.fx import Tracer, _symbolic_trace

from lowtide.capture.patches.distributions import prepare_torch_for_compiling
from lowtide.compat.threads import forced_eager, is_compiling
from lowtide.patching import declare, declare_wrapper, wrapping

declare_wrapper(eval_frame, "_callback_from_stance", lambda *_: None, forced_eager.get)


@contextmanager
def _tracing_with_its_own_flag() -> Iterator[None]:
    """`Tracer.trace` sets a global that makes every thread's compiled calls raise. Its twin sets a copy of it."""
    prepare_torch_for_compiling()  # `torch.compile` wraps this method too, for good, so its wrapper must go first
    trace = inspect.unwrap(Tracer.trace)
    twin = FunctionType(trace.__code__, dict(trace.__globals__), argdefs=trace.__defaults__, closure=trace.__closure__)
    untraced = torch.compiler.disable(twin)
    with wrapping(Tracer, "trace", lambda _, *args, **kwargs: untraced(*args, **kwargs), is_compiling.get):
        yield


if hasattr(_symbolic_trace, "_is_fx_tracing_flag"):  # from torch 2.14 each thread has its own
    declare("Tracer.trace", _tracing_with_its_own_flag)


@torch.compiler.disable
def _set_rng_state(new_state: torch.Tensor) -> None:
    """torch's compilers restore the generator when they end, which would make other threads repeat their draws.

    There is nothing to restore, since tracing draws on fake tensors only.
    """
    if not is_compiling.get():
        torch.set_rng_state(new_state)


declare("torch.random.set_rng_state", partial(mock.patch.object, torch.random, "set_rng_state", _set_rng_state))
