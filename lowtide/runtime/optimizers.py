"""Learns of the process's optimizers, and of their steps outside the compiled code."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowtide.hosting.choices import keeps_gradient
from lowtide.hosting.tensor import Hosted
from lowtide.patching import Need, declare, wrapping

# One that has never stepped may hold state all the same, from a checkpoint.
existing: WeakSet[Optimizer] = WeakSet()
offloaded: WeakSet[Optimizer] = WeakSet()
# How often each has stepped.
stepped: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
# Called when an optimizer has been made or loaded; then, and before each step; and after each step.
first_listeners: list[Callable[[Optimizer], None]] = []
early_listeners: list[Callable[[Optimizer], None]] = []
listeners: list[Callable[[Optimizer], None]] = []


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def uses_the_host(optimizer: Optimizer) -> bool:
    weights = weights_of(optimizer)
    return optimizer in offloaded or any(
        isinstance(x, Hosted) or not keeps_gradient(x) for x in weights if x.requires_grad
    )


def before_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        prepare(optimizer)


def prepare(optimizer: Optimizer) -> None:
    for listener in early_listeners:
        listener(optimizer)


def after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        stepped[optimizer] = stepped.get(optimizer, 0) + 1
        for listener in listeners:
            listener(optimizer)


def _noting(set_up: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    set_up(optimizer, *args, **kwargs)
    if meet(optimizer):
        for listener in first_listeners:
            listener(optimizer)
        before_step(optimizer)


def meet(optimizer: Optimizer) -> bool:
    """Note that it exists, unless it only wraps another."""
    if has_state := _has_own_state(optimizer):
        existing.add(optimizer)
    return has_state


def _has_own_state(optimizer: Optimizer) -> bool:
    """A wrapper, such as Accelerate's, has none."""
    return {"state", "param_groups"} <= vars(optimizer).keys() and type(optimizer).__hash__ is not None


def _subclasses(base: type[Optimizer]) -> list[type[Optimizer]]:
    return [base, *(each for child in base.__subclasses__() for each in _subclasses(child))]


@contextmanager
def _watching() -> Iterator[None]:
    # torch keeps no list of those that were made before now, but each refers to its class.
    found = (each for each in gc.get_referrers(*_subclasses(Optimizer)) if issubclass(type(each), Optimizer))
    existing.update(filter(_has_own_state, found))
    with ExitStack() as stack:
        for name in ("__init__", "__setstate__"):
            stack.enter_context(wrapping(Optimizer, name, _noting, lambda: not torch.compiler.is_compiling()))
        stack.enter_context(register_optimizer_step_post_hook(after_step))
        yield


declare("hooks on every optimizer", _watching, Need.OPTIMIZERS)
declare("a hook before every optimizer's step", lambda: register_optimizer_step_pre_hook(before_step), Need.OFFLOADING)
