"""The float64 run that results are judged against.

    with recorded_draws() as draws:
        eager = step(model, batch)
    model64, batch64 = float64_copy((model, batch))
    with in_float64(draws):
        reference = step(model64, batch64)

Draws are recorded and replayed because the same seed gives other numbers in another type.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import (
    OpOverload,
    TorchDispatchMode,
    aliased_arguments,
    named_arguments,
    tree_leaves,
    tree_map,
)
from lowtide.compat.float64 import FLOAT64_FORMS
from lowtide.compat.threads import Switch
from lowtide.graph.ops import info_of

aten = torch.ops.aten
T = TypeVar("T")


class ReplayError(RuntimeError):
    """The float64 run cannot be given the random numbers of the recorded one."""


@dataclass(frozen=True)
class Draw:
    op: OpOverload
    values: Tensor


@contextmanager
def recorded_draws() -> Iterator[list[Draw]]:
    """Run eagerly as usual, and keep a copy of every random draw."""
    recorder = _Recorder()
    with recorder:
        yield recorder.draws


@contextmanager
def in_float64(draws: Sequence[Draw] = ()) -> Iterator[None]:
    """Compute in float64 whatever type the code asks for, with `draws` in place of new random numbers.

    Tensors that are differentiated or written to must be float64 already: see `float64_copy`.
    Autocast needs no care, as it leaves float64 alone.
    """
    with _float64_by_default, _Float64(draws) as mode:
        yield
    if mode.pending:
        raise ReplayError(f"the float64 run left {len(mode.pending)} recorded draws unused")


@Switch
def _float64_by_default() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(default)


def float64_copy(nest: T) -> T:
    """A deep copy of modules and tensors, in float64. Ties between parameters are kept."""
    nest = independent_copy(nest)
    for leaf in tree_leaves(nest):
        widen_in_place(leaf)
    return nest


def independent_copy(nest: T) -> T:
    """A deep copy that keeps strides, and takes a tensor that is the result of an operation as a new leaf."""
    results = [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor) and not leaf.is_leaf]
    return copy.deepcopy(nest, {id(result): copy.deepcopy(result.detach()).requires_grad_() for result in results})


def widen_in_place(target: object) -> None:
    """Turn a module or a leaf tensor to float64, so that closures and optimizers that hold it see the change."""
    tensors = [*target.parameters(), *target.buffers()] if isinstance(target, nn.Module) else [target]
    for tensor in tensors:
        if isinstance(tensor, Tensor) and _widened(tensor.dtype) != tensor.dtype:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = _widened(tensor.data)
            tensor.grad = _widened(gradient)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_widened(value.dtype))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, torch.dtype) and value.is_complex:
        return torch.complex128
    return value


def _is_draw(op: OpOverload, arguments: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if not info_of(op).draws_inside:
        return True
    # Its results also depend on its inputs, so they must be computed again and cannot be replayed.
    if arguments.get("dropout_p") or arguments.get("training") or (arguments.get("dropout") and arguments.get("train")):
        raise ReplayError(f"{op} draws inside its kernel, so its numbers cannot be replayed in float64")
    return False


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Draw] = []

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if _is_draw(op, named_arguments(op, args, kwargs)):
            values = result[1] if op is aten.native_dropout.default else result
            self.draws.append(Draw(op, values.clone()))
        return result


class _Float64(TorchDispatchMode):
    """Widens every op to float64. It sits below autograd, so it also catches casts in backward and custom functions."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        super().__init__()
        self.pending = deque(draws)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.lift_fresh.default:  # `torch.tensor(..., dtype=...)`, which nobody else holds yet
            return _widened(args[0])
        if op is aten.view.dtype:
            return op(*args)
        aliased = aliased_arguments(op)
        arguments = {
            name: value if name in aliased else tree_map(_widened, value)
            for name, value in named_arguments(op, args, kwargs or {}).items()
        }
        items = list(arguments.items())
        kernel = FLOAT64_FORMS.get(op, op)
        result = kernel(*(value for _, value in items[: len(args)]), **dict(items[len(args) :]))
        return self._replayed(op, arguments, result) if _is_draw(op, arguments) else result

    def _replayed(self, op: OpOverload, arguments: dict[str, Any], result: Any) -> Any:
        if not self.pending:
            raise ReplayError(f"the float64 run calls {op}, but no recorded draw is left")
        draw = self.pending.popleft()
        drawn = result[1] if op is aten.native_dropout.default else result
        if draw.op is not op or draw.values.shape != drawn.shape:
            raise ReplayError(f"the float64 run calls {op} where the recorded one called {draw.op}, or on other sizes")
        drawn.copy_(draw.values)
        if op is aten.native_dropout.default and arguments["train"] is not False and arguments["p"] < 1:
            result[0].copy_(arguments["input"] * drawn / (1 - arguments["p"]))
        return result
