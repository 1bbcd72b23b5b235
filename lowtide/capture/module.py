"""Compiling a module in place: it gets a `forward` of its own, and nothing else about it changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from lowtide.capture.dynamo import compile_callable
from lowtide.options import Options

# Lightning and trainers like it call these instead of `forward`, and the loss is computed in them.
_STEPS = ("training_step", "validation_step", "test_step")


def compile_module(module: nn.Module, options: Options) -> nn.Module:
    for name in ("forward", *(name for name in _STEPS if inspect.isfunction(getattr(type(module), name, None)))):
        present = vars(module).get(name)
        replaced = present.replaced if isinstance(present, CompiledForward) else present
        setattr(module, name, CompiledForward(module, options, replaced, name))
    return module


class CompiledForward:
    """A module's compiled `forward`, or another method. Pickles name this class and its state's keys, so keep both.

    `replaced` is the instance attribute named `method` that it replaced, if there was one.
    """

    def __init__(self, module: nn.Module, options: Options, replaced: Callable[..., Any] | None, method: str) -> None:
        self.module, self.options, self.replaced, self.method = module, options, replaced, method
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            return self._original()(*args, **kwargs)
        if self._compiled is None:
            self._compiled = compile_callable(self._original(), self.options)
        return self._compiled(*args, **kwargs)

    def _original(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._original()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
            return getattr(self._original(), name)
        raise AttributeError(name)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "options": asdict(self.options),
            "replaced": self.replaced,
            "method": self.method,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledForward.__init__(self, state["module"], Options(**state["options"]), state["replaced"], state["method"])
