"""One call of a user's step, which can be made again and again from the same state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import tree_map
from lowtide.errors import LowtideError
from lowtide.execute.intrinsics import random_state
from lowtide.measure.meter import working_bytes
from lowtide.measure.reference import in_float64, recorded_draws
from lowtide.measure.results import first_loss, named_leaves
from lowtide.measure.state import SavedState, host_copy, reachable

# Not 1, which would hide a backward that ignores its incoming gradient.
_UPSTREAM = 0.375
# How far two eager runs may differ. Reordered atomic additions stay below this, and different data exceeds it.
_ROUGHLY = 0.02


class Trial:
    """`run` is what to call, and `target` the module, optimizer or function whose state it changes."""

    def __init__(self, target: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._run = run
        self._args, self._kwargs = tree_map(_as_leaf, (args, kwargs))
        own_name = "optimizer" if isinstance(target, torch.optim.Optimizer) else ""
        self._roots = {own_name: target, **_named_arguments(target, self._args, self._kwargs)}
        self._state = SavedState(self._roots)
        tensors = [value for _, value in reachable(self._roots) if isinstance(value, Tensor)]
        self._weights = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
        self._device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        self._drawing_on = next((x.device for x in tensors if not (x.is_cpu or x.is_meta)), self._device)
        self._differentiates = False
        self._unsteady: set[str] = set()

    def eager_and_float64_results(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Call this first, while the step runs eagerly: it also learns how the step behaves."""
        self._differentiates = self._call_differentiates()
        first = self.results()
        with self._restored():
            with recorded_draws() as draws:
                output = self._step()
            eager = self._values(output)
        self._unsteady = _unsteady_numbers(first, eager)
        with self._restored():
            self._state.widen()
            try:
                with in_float64(draws):
                    output = self._step()
            except Exception as error:
                raise LowtideError(f"verify needs to run the step in float64, but that raised: {error}") from error
            reference = self._values(output)
        # Use the first run as eager's result. Recording the draws takes a dispatch mode, which turns off some fast
        # paths.
        return {name: value for name, value in first.items() if name not in self._unsteady}, reference

    def results(self) -> dict[str, Any]:
        """All that the step returns or can change, by name."""
        with self._restored():
            return self._values(self._step())

    def peak(self) -> int:
        """The measured peak of a second step, when optimizer state exists and nothing is left to compile."""

        def step() -> None:
            self._step()
            for weight in () if self._differentiates else fresh:
                weight.grad = None

        fresh = [weight for weight in self._weights if weight.grad is None]
        with self._restored():
            step()
            return working_bytes(step, self._device)

    def _call_differentiates(self) -> bool:
        reached: list[bool] = []
        with self._restored(), ExitStack() as hooks:
            for weight in self._weights:
                hooks.enter_context(weight.register_hook(lambda _: reached.append(True)))
            self._run(*self._args, **self._kwargs)
        return bool(reached)

    def _step(self) -> Any:
        output = self._run(*self._args, **self._kwargs)
        if not self._differentiates and (loss := _loss_of(output)) is not None:
            # The tangent is uneven, because equal values would hide a permuted gradient. It is exact in every type.
            steps = torch.arange(loss.numel(), device=loss.device).view(loss.shape)
            loss.backward((_UPSTREAM * (1 - steps % 11 / 8)).to(loss.dtype))
        return output

    def _values(self, output: Any) -> dict[str, Any]:
        returned = named_leaves({"output": output})
        values = {name: host_copy(leaf) if isinstance(leaf, Tensor) else leaf for name, leaf in returned.items()}
        values |= self._state.values()
        values["the random state"] = random_state(self._drawing_on)
        return {name: value for name, value in values.items() if name not in self._unsteady}

    @contextmanager
    def _restored(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._state.restore()


def _as_leaf(value: Any) -> Any:
    """Detach an argument from the ops that made it. They are not part of the step, and allow only one backward."""
    return value.detach().requires_grad_() if isinstance(value, Tensor) and not value.is_leaf else value


def _named_arguments(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
        return dict(signature.bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def _loss_of(output: Any) -> Tensor | None:
    leaves = named_leaves(output).values()
    differentiable = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    if not differentiable:
        return None
    loss = first_loss(output)
    return loss if loss.requires_grad else differentiable[0]


def _unsteady_numbers(first: dict[str, Any], second: dict[str, Any]) -> set[str]:
    """The Python values, such as timings, that differ between two eager runs. Tensors may differ only by rounding."""
    names = set()
    for name in first | second:
        a, b = first.get(name), second.get(name)
        if not isinstance(a, Tensor) and not isinstance(b, Tensor):
            names |= {name} if a != b else set()
        elif not _roughly_equal(a, b):
            raise LowtideError(
                f"cannot verify a step that does not repeat: two eager runs from the same state differ in {name}. "
                "If it reads from an iterator or a file, pass it the data instead."
            )
    return names


def _roughly_equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape != b.shape:
        return False
    a, b = a.to_dense(), b.to_dense()
    if a is b or not a.is_floating_point():
        return a is b or torch.equal(a, b)
    a, b = (tensor.double().nan_to_num(0, 0, 0) for tensor in (a, b))
    return bool((a - b).norm() <= _ROUGHLY * a.norm())
