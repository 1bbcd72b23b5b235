"""Lets lowtide wrap what `torch.compile` returns for its backend. torch itself gives a backend only finished graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch._dynamo.backends import registry
from torch._dynamo.eval_frame import OptimizeContext, innermost_backend

from lowtide.capture.patches.distributions import prepare_torch_for_compiling
from lowtide.patching import Need, declare, wrapping

Function = Callable[..., Any]


def wrap_compiled_functions(backend: Function, wrap: Callable[..., Function]) -> None:
    """For `backend`, return `wrap(function, compiled, whole=fullgraph, **what the backend would be given)`."""

    def compile_and_wrap(compile_target: Any, context: Any, target: Any) -> Any:
        compiled, chosen = compile_target(context, target), innermost_backend(context.callback)
        # A module or a class comes back here with its `__call__`.
        if getattr(chosen, "compiler_fn", chosen) is not backend or isinstance(target, (nn.Module, type)):
            return compiled
        return wrap(target, compiled, whole=context.fullgraph, **getattr(chosen, "kwargs", {}))

    declare("OptimizeContext.__call__", partial(_applied, compile_and_wrap), Need.BACKEND)


@contextmanager
def _applied(wrapper: Function) -> Iterator[None]:
    prepare_torch_for_compiling()
    with wrapping(OptimizeContext, "__call__", wrapper, lambda: True):
        yield
    # The next `torch.compile` must load the entry point again, since that installs this patch.
    registry._COMPILER_FNS.pop("lowtide", None)
    registry._discover_entrypoint_backends.__wrapped__()
