"""Hides the hooks that repeat the one before them to no effect.

transformers adds a hook that calls `requires_grad_` whenever checkpointing is switched on, which TRL does at every
step. Dynamo guards a module's hooks, so it would compile every step anew.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from lowtide.compat.autograd import forward_hooks_of


@contextmanager
def without_repeated_hooks(model: nn.Module) -> Iterator[None]:
    tables = [hooks for module in model.modules() if len(hooks := forward_hooks_of(module)) > 1]
    hidden = [{key: hooks.pop(key) for key in _last_repeats(hooks)} for hooks in tables]
    try:
        yield
    finally:
        for hooks, repeats in zip(tables, hidden, strict=True):
            hooks.update(repeats)


def _last_repeats(hooks: dict[int, Any]) -> list[int]:
    last = list(takewhile(lambda key: _only_asks_for_gradients(hooks[key]), reversed(hooks)))
    return last[::-1][1:]


def _only_asks_for_gradients(hook: Any) -> bool:
    return type(hook) is FunctionType and _meaning(hook.__code__) in _ASKING


def _meaning(code: CodeType) -> tuple[Any, ...]:
    return code.co_code, code.co_names, code.co_consts, code.co_argcount


def _with_true(module: nn.Module, inputs: Any, output: Tensor) -> None:
    output.requires_grad_(True)


def _by_default(module: nn.Module, inputs: Any, output: Tensor) -> None:
    output.requires_grad_()


_ASKING = [_meaning(hook.__code__) for hook in (_with_true, _by_default)]
