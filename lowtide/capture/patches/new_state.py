"""Creates a stock optimizer's state while its first step is traced, so that one graph serves every step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lowtide.capture.patches.intercept import Arguments, after_the_call, inline, python_object
from lowtide.hosting.tensor import Hosted


def create_state(tx: Any, init_group: Callable[..., Any], args: Arguments) -> None:
    """`args` are those of the traced call of `init_group`: the optimizer, a group, and lists to fill."""
    optimizer = python_object(args[0])
    is_read = id(optimizer.state) in tx.output.side_effects.id_to_variable  # then Dynamo holds its own copy
    if is_read or "state_steps" not in init_group.__code__.co_varnames:
        return
    flags = inline(tx, _have_gradients, args[:1], {}).as_python_constant()
    for group, have in zip(optimizer.param_groups, flags, strict=True):
        for weight, has_gradient in zip(group["params"], have, strict=True):
            if has_gradient and weight not in optimizer.state and type(weight) in (Tensor, nn.Parameter, Hosted):
                after_the_call(partial(_drop_unless_stepped, optimizer, weight))
                _create(init_group, optimizer, {**group, "params": [weight]}, len(args) - 2)


def _have_gradients(optimizer: Optimizer) -> list[list[bool]]:
    return [[weight.grad is not None for weight in group["params"]] for group in optimizer.param_groups]


def _create(init_group: Callable[..., Any], optimizer: Optimizer, group: dict[str, Any], lists: int) -> None:
    (weight,) = group["params"]
    real = weight.grad
    if real is not None and real.is_sparse:
        return
    weight.grad = weight.detach() if real is None else real  # a traced backward has not run yet
    try:
        init_group(optimizer, group, *([] for _ in range(lists)))
    finally:
        weight.grad = real


def _drop_unless_stepped(optimizer: Optimizer, weight: Tensor) -> None:
    """A call that fails before its update leaves no state behind."""
    if weight in optimizer.state and not optimizer.state[weight].get("step", 0):
        del optimizer.state[weight]
