"""Guards on two things that Dynamo relies on when it calls a module: the global hooks, and the class's methods."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from lowtide.capture.patches.copies import adopt_if_cloned
from lowtide.capture.patches.intercept import Arguments, Reach, intercepts, python_function, python_object
from lowtide.capture.patches.layers.calls import call_layer

_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


@intercepts(UnspecializedNNModuleVariable, "call_function", Reach.BACKWARD)
def _call_module(call: Any, module: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    adopt_if_cloned(module.value)
    for name in _GLOBAL_HOOKS:
        hooks = AttrSource(tx.import_source("torch.nn.modules.module"), name)
        install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return call_layer(partial(call, module, tx, *args, **kwargs), module, tx, (args, kwargs))


@intercepts(InstructionTranslatorBase, "inline_user_function_return", Reach.BACKWARD)
def _call_method(inline: Any, tx: Any, callee: Any, args: Arguments, *rest: Any, **kwargs: Any) -> Any:
    """Guards on the class serve all its instances. IPython's autoreload keeps the function and replaces its code."""
    kind = type(python_object(args[0])) if args else object
    if issubclass(kind, nn.Module):
        for owner, name in _places(kind, python_function(callee)[0]):
            method = AttrSource(GlobalSource(tx.output.install_global_by_id("__lowtide", owner)), name)
            install_guard(method.make_guard(GuardBuilder.ID_MATCH), method.make_guard(GuardBuilder.CLOSURE_MATCH))
    return inline(tx, callee, args, *rest, **kwargs)


def _places(kind: type, function: Any) -> Iterator[tuple[type, str]]:
    """Where `function` is found as a method: on `kind`, or on the base that `super()` leads to."""
    for base in set(kind.__mro__) - {nn.Module, object}:  # tracers swap `nn.Module`'s methods for a while
        for name, value in vars(base).items():
            if value is function and isinstance(value, FunctionType):
                yield kind if getattr(kind, name) is function else base, name
