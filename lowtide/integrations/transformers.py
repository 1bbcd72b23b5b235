"""transformers, and the peft and TRL models that are built on it.

Checkpointing puts a hook on the embedding that calls `requires_grad_` on its output. Dynamo would trace all the layers
before it found that it must end the graph there. TRL adds another such hook at every step, and each would fail a guard.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import forward_hooks_of
from lowtide.compat.dataless import has_data
from lowtide.libraries import around_calls

_OUR_HOOK = -1


@contextmanager
def with_traceable_hooks(model: nn.Module) -> Iterator[None]:
    modules = [module for module in model.modules() if forward_hooks_of(module)]
    hidden = [_hide(module) for module in modules]
    try:
        yield
    finally:
        for module, hooks in zip(modules, hidden, strict=True):
            if hooks:
                forward_hooks_of(module).pop(_OUR_HOOK, None)
                forward_hooks_of(module).update(hooks)


def _hide(module: nn.Module) -> dict[int, Any]:
    """Another hook may keep the output and read its `.grad`. Then it stays a leaf, and only repeats are hidden."""
    hooks, weight = forward_hooks_of(module), next(module.parameters(), None)
    asking = [*takewhile(lambda key: _only_asks_for_gradients(hooks[key]), reversed(hooks))][::-1]
    if len(asking) < len(hooks) or weight is None or not has_data(weight):
        return {key: hooks.pop(key) for key in asking[1:]}
    hidden = {key: hooks.pop(key) for key in asking}
    hooks[_OUR_HOOK] = _hook_on(weight.device)
    return hidden


@cache
def _hook_on(device: torch.device) -> Any:
    """A reentrant checkpoint would drop its weights' gradients if its input needed none, so the output still does."""
    with torch.inference_mode(False):
        zero = torch.zeros((), device=device, requires_grad=True)
    return lambda module, inputs, output: output if output.requires_grad else output - zero


def _only_asks_for_gradients(hook: Any) -> bool:
    """By its code, since peft, TRL and training scripts each have a copy."""
    return type(hook) is FunctionType and _meaning(hook.__code__) in _ASKING


def _meaning(code: CodeType) -> tuple[Any, ...]:
    return code.co_code, code.co_names, code.co_consts, code.co_argcount


def _with_true(module: nn.Module, inputs: Any, output: Tensor) -> None:
    output.requires_grad_(True)


def _by_default(module: nn.Module, inputs: Any, output: Tensor) -> None:
    output.requires_grad_()


_ASKING = [_meaning(hook.__code__) for hook in (_with_true, _by_default)]

around_calls.append(with_traceable_hooks)
