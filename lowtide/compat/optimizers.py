"""The private attributes by which optimizers, their hooks and their schedulers find each other."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

stock = importlib.import_module("torch.optim.optimizer")  # `torch.optim` deletes the attribute


class SchedulerAware:
    """A `step` that calls `note_step` itself, so that a scheduler leaves it in place."""

    _wrapped_by_lr_sched = True


def note_step(optimizer: Any) -> None:
    """Without this, a scheduler warns that it was stepped first."""
    optimizer._opt_called = True


def without_schedulers_wrapper(optimizer: Optimizer) -> Callable[..., Any] | None:
    """The `step` that the instance has of its own, unless all that it adds is `note_step`."""
    step = vars(optimizer).get("step")
    only_notes = hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    return None if only_notes else step


def step_for(optimizer: Optimizer, weights: Collection[Tensor]) -> None:
    """A step of one of torch's optimizers on only these weights, without its hooks."""
    chosen = set(weights)
    groups = [group | {"params": [x for x in group["params"] if x in chosen]} for group in optimizer.param_groups]
    _step_with(optimizer, param_groups=groups)


def step_on(optimizer: Optimizer, group: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> None:
    """The same on other weights, which have these `states` and the settings of `group`."""
    _step_with(optimizer, param_groups=[group | {"params": list(states)}], state=states)


def step_of(kind: Any) -> Callable[..., Any]:
    """A class's `step` without its hooks, which torch adds when the first instance is made."""
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


def _step_with(optimizer: Optimizer, **changes: Any) -> None:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **changes)
    step_of(type(optimizer))(twin)


def hooks_before_step(optimizer: Optimizer) -> tuple[Any, ...]:
    return *stock._global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()


def hooks_after_step(optimizer: Optimizer) -> tuple[Any, ...]:
    return *optimizer._optimizer_step_post_hooks.values(), *stock._global_optimizer_post_hooks.values()
