"""Truncated backpropagation through time. It changes the gradient, so it is a function to call and never a pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lowtide.capture.dynamo import compile_callable
from lowtide.compat.dispatch import tree_leaves, tree_map
from lowtide.measure.results import named_leaves
from lowtide.options import Options
from lowtide.progress import progress
from lowtide.training.checks import require_count, require_reduction, require_scalar
from lowtide.training.compiled import kept


@dataclass(frozen=True)
class Truncated:
    """Everything here is detached. `state` is the last window's, and `statistics` is summed over the windows."""

    loss: Tensor
    state: Any
    statistics: Any
    count: float


@torch.compiler.disable
def truncated_backward(
    step: Callable[..., tuple[Any, ...]],
    *sequences: Tensor,
    window: int,
    dim: int = 0,
    state: Any = None,
    context: Mapping[str, Any] | None = None,
    reduction: str = "mean",
    count: Callable[..., float | Tensor] | None = None,
    backward: Callable[[Tensor], object] = Tensor.backward,
    **options: Any,
) -> Truncated:
    """Run `step` forward and backward on one window of `sequences` after another, adding into `.grad`.

    Args:
        step: A module or function. `step(*windows, state, **context)` returns `(loss, state)` or
            `(loss, state, statistics)`. State and statistics are tensors or nests of them.
        sequences: Tensors of one length along `dim`, which is time.
        state: What the first window starts from. The later ones get the state before them, detached.
        context: What every window reads whole, such as an encoder's output. Its gradient is summed over
            the windows, and backpropagated once at the end.
        reduction: "mean" weights each window's loss by its count; "sum" adds the losses.
        count: `count(*windows)` is what the window's loss is a mean over. The default is its length.
        backward: Called on each window's weighted loss, as in `lambda loss: scaler.scale(loss).backward()`.
        options: Those of `apply_passes`.
    """
    require_reduction(reduction)
    _require_windows(sequences, window, dim)
    parsed = Options.parse(options)
    compiled = kept(step, parsed, lambda: compile_callable(_call, parsed))
    cuts = _Cuts()
    windows = list(zip(*(sequence.split(window, dim) for sequence in sequences), strict=True))
    counts = [require_count(count(*parts) if count else parts[0].shape[dim]) for parts in windows]
    total = sum(counts)
    if reduction == "mean" and not total:
        raise ValueError("there is no mean to take: every window has a count of 0")

    state, context = cuts.make(state), cuts.make(dict(context or {}))
    losses, statistics = [], None
    with progress("lowtide.truncated_backward", len(windows)) as bar:
        for parts, size in zip(windows, counts, strict=True):
            loss, state, *extra = _checked(compiled(step, cuts.make(parts), state, context))
            if reduction == "sum" or size:  # a mean over nothing is NaN, even at weight zero
                loss = loss * (size / total) if reduction == "mean" else loss
                if torch.is_grad_enabled():
                    backward(loss)
                losses.append(loss.detach())
            state, extra = _detached((state, extra))
            if extra:
                statistics = extra[0] if statistics is None else tree_map(lambda a, b: a + b, statistics, extra[0])
            bar.advance()
    cuts.backward()
    return Truncated(torch.stack(losses).sum(), state, statistics, total)


def _call(step: Callable[..., Any], parts: tuple[Tensor, ...], state: Any, context: dict[str, Any]) -> Any:
    return step(*parts, state, **context)


class _Cuts:
    """Replaces tensors that were computed before the windows with leaves, which collect the windows' gradients.

    Autograd can go through the earlier computation only once, so `backward` does that at the end.
    """

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def make(self, nest: Any) -> Any:
        return tree_map(self._cut, nest)

    def _cut(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.grad_fn is None:
            return value
        leaf = value.detach().requires_grad_()
        self._pairs.append((value, leaf))
        return leaf

    def backward(self) -> None:
        reached = [(value, leaf.grad) for value, leaf in self._pairs if leaf.grad is not None]
        if reached:
            torch.autograd.backward([value for value, _ in reached], [gradient for _, gradient in reached])


def _require_windows(sequences: tuple[Tensor, ...], window: int, dim: int) -> None:
    if isinstance(window, bool) or not isinstance(window, Integral) or window < 1:
        raise ValueError(f"window must be a whole number of steps, at least 1, not {window!r}")
    if not sequences or not all(isinstance(sequence, Tensor) for sequence in sequences):
        raise TypeError("truncated_backward takes one or more tensors to cut into windows, after the step")
    shapes = [tuple(sequence.shape) for sequence in sequences]
    if not all(-len(shape) <= dim < len(shape) for shape in shapes) or len({shape[dim] for shape in shapes}) > 1:
        raise ValueError(f"the sequences must have one length along dim {dim}, but their shapes are {shapes}")
    if not shapes[0][dim]:
        raise ValueError(f"the sequences are empty along dim {dim}")


def _checked(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, (tuple, list)) or len(result) not in (2, 3):
        raise TypeError("step must return (loss, state) or (loss, state, statistics)")
    for leaf in tree_leaves(result[1]):
        if not isinstance(leaf, Tensor) and any(isinstance(value, Tensor) for value in named_leaves(leaf).values()):
            raise TypeError(f"cannot detach state held in a {type(leaf).__name__}; use tuples, lists or dicts")
    return require_scalar(result[0], "step"), *result[1:]


def _detached(nest: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, nest)
