"""Replacements for calls that Dynamo cannot trace, or could trace only by making a changing number a constant."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.capture.host_state import step_offloaded
from lowtide.compat.arithmetic import is_being_traced, number_in
from lowtide.compat.optimizers import hooks_after_step, hooks_before_step, note_step


def step_with_hooks(step: Callable[..., Any], moves_state: bool, /, *args: Any, **kwargs: Any) -> Any:
    optimizer = args[0]
    for hook in hooks_before_step(optimizer):
        if (replaced := hook(optimizer, args, kwargs)) is not None:
            args, kwargs = replaced
    result = step_offloaded(step, *args, **kwargs) if moves_state else step(*args, **kwargs)
    for hook in hooks_after_step(optimizer):
        hook(optimizer, args, kwargs)
    return result


def step_in_grad_mode(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
        return step(optimizer, *args, **kwargs)


def step_and_note(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    note_step(optimizer)
    return step(optimizer, *args, **kwargs)


def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if set_to_none:  # do not read `.grad`, or Dynamo would recompile when it changes
                parameter.grad = None
            elif parameter.grad is not None:
                if parameter.grad.requires_grad:
                    parameter.grad = parameter.grad.detach()
                parameter.grad.zero_()


def widened(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.double() for tensor in tensors]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def in_float32(tensors: list[Tensor | None]) -> list[Tensor | None]:
    return [each.float() if each is not None and each.element_size() == 2 else each for each in tensors]


def round_into(targets: list[Tensor | None], sources: list[Tensor | None], weights: list[Tensor]) -> None:
    """Undo `in_float32`. SGD's first step has no momentum, and leaves the new one in its list."""
    for at, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if target is None and source is not None:
            targets[at] = source.to(weights[at].dtype)
        elif target is not None and source is not None and target.element_size() == 2:
            target.copy_(source)


def vector_norm(tensor: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, ord, dtype=dtype)


def scaled(*operands: Any, name: str, out: Tensor | None = None) -> Tensor:
    """The operator `name`, whose last operand is a scale that varies.

    A trace gets a formula. Otherwise it is ATen's own call, so a graph that runs as written takes what eager takes.
    """
    first, *others, scale = operands
    base = name.removesuffix("_")
    if not is_being_traced():
        keyword = list(inspect.signature(SCALED[base]).parameters)[-1]
        call = getattr(Tensor, name) if out is None else partial(getattr(torch, name), out=out)
        return call(first, *others, **{keyword: number_in(scale)})
    if out is not None:
        return out.copy_(scaled(*operands, name=name))
    if base != "lerp":
        return (first.add if name == base else first.add_)(SCALED[base](*operands))
    return SCALED[base](*operands) if name == base else first.copy_(SCALED[base](*operands))


def _add(input: Tensor, other: Tensor, alpha: Any) -> Tensor:
    return other * alpha


def _sub(input: Tensor, other: Tensor, alpha: Any) -> Tensor:
    return other * -alpha


def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return tensor1 * value * tensor2


def _addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return tensor1 * value / tensor2


def _lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    wide = torch.promote_types(input.dtype, torch.float32)  # a tensor weight would be rounded to 16 bits
    return torch.lerp(input.to(wide), end.to(wide), weight).to(input.dtype)


# What each operator adds to its first operand, or the result of `lerp`. The parameters have ATen's names.
SCALED: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "sub": _sub,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
}

# The foreach operators that the tensor method of the same name does not match.
FOREACH_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}
