"""Loss, gradient and curvature products over a whole data set, in the memory of one mini-batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowtide.compat.dispatch import tree_leaves, tree_map
from lowtide.compat.threads import Switch
from lowtide.options import Options
from lowtide.progress import progress
from lowtide.training.checks import require_count, require_reduction
from lowtide.training.compiled import WholeOrEager, code_of, kept
from lowtide.training.derivatives import Sums, Vector, add_batch
from lowtide.training.vectors import Request, Vectors, zeros


@dataclass(frozen=True)
class Accumulated:
    """What was not asked for is None. `gradient` has one tensor for each trainable parameter, in the model's order."""

    loss: Tensor
    gradient: list[Tensor] | None
    hessian_product: Any
    gauss_newton_product: Any
    count: float


@torch.compiler.disable
def accumulate(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    batches: Iterable[Any],
    *,
    gradient: bool = True,
    hessian: Vectors | None = None,
    gauss_newton: Vectors | None = None,
    reduction: str = "mean",
    count: Callable[[Any, Any], float | Tensor] | None = None,
    **options: Any,
) -> Accumulated:
    """Total `loss_fn(model(inputs), target)` and its derivatives over `batches`, with one forward pass for each.

    Args:
        batches: Any iterable of `(inputs, target)`, read once. Inputs in a tuple, list or mapping are unpacked
            into the call. A batch that is itself a mapping serves as both.
        gradient: Whether to compute the gradient. `.grad` is never touched.
        hessian, gauss_newton: What to multiply by that matrix: a list with one tensor for each trainable
            parameter, or a flat tensor; or several of them, as a list of lists or the rows of a matrix.
        reduction: "mean" weights each mini-batch's loss by its count; "sum" adds the losses.
        count: `count(inputs, target)` is what the mini-batch's loss is a mean over, such as its tokens.
            The default is the length of the first tensor in the target, or else in the inputs.
        options: Those of `apply_passes`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accumulate takes an nn.Module, not a {type(model).__name__}")
    require_reduction(reduction)
    named: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    parameters = list(named.values())
    second_order = hessian is not None or gauss_newton is not None
    if (gradient or second_order) and not parameters:
        raise ValueError("the model has no trainable parameters to differentiate by")
    by_hessian = Request.parse(hessian, named, "hessian")
    by_gauss_newton = Request.parse(gauss_newton, named, "gauss_newton")

    home = next(model.parameters(), next(model.buffers(), torch.zeros(())))
    zero = home.new_zeros((), dtype=torch.promote_types(home.dtype, torch.float32))
    sums = Sums(zero, zeros(named) if gradient else None, by_hessian.products, by_gauss_newton.products)
    parsed = Options.parse(options)
    key = code_of(loss_fn), gradient, len(sums.hessian), len(sums.gauss_newton), parsed
    step = kept(model, key, lambda: WholeOrEager(add_batch, parsed))

    seen, total, unit = 0, 0.0, 0.0
    with ExitStack() as stack:
        bar = stack.enter_context(progress("lowtide.accumulate", length_hint(batches) or None))
        stack.enter_context(_buffers_restored_on_error(model))
        stack.enter_context(torch.set_grad_enabled(gradient or second_order))
        if second_order:
            stack.enter_context(_twice_differentiable_kernels(model))
        for batch in batches:
            inputs, target = _moved(_pair(batch), home.device)
            size = require_count((count or _length)(inputs, target))
            seen, total = seen + 1, total + size
            # Each loss is weighted relative to the first count, so float16 gradients keep their usual magnitude.
            unit = unit or size
            if reduction == "sum" or size:  # a mean over nothing is NaN, even at weight zero
                weight = torch.full_like(zero, size / unit if reduction == "mean" else 1)
                step(model, loss_fn, parameters, sums, inputs, target, weight)
            bar.advance()
        if not seen:
            raise ValueError("batches is empty; if it is a generator or an iterator, it may be used up")
        if reduction == "mean" and not total:
            raise ValueError(f"there is no mean to take: all {seen} mini-batches have a count of 0")

    scale = unit / total if reduction == "mean" else 1

    def finished(vector: Vector) -> Vector:
        return [part.mul_(scale).to(parameter.dtype) for part, parameter in zip(vector, parameters, strict=True)]

    return Accumulated(
        loss=sums.loss * scale,
        gradient=None if sums.gradient is None else finished(sums.gradient),
        hessian_product=by_hessian.answer([finished(product.total) for product in sums.hessian]),
        gauss_newton_product=by_gauss_newton.answer([finished(product.total) for product in sums.gauss_newton]),
        count=total,
    )


def _pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch), dict(batch)
    if isinstance(batch, (tuple, list)) and len(batch) == 2:
        return dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0], batch[1]
    found = f"{type(batch).__name__} of {len(batch)}" if isinstance(batch, (tuple, list)) else type(batch).__name__
    raise TypeError(f"a mini-batch must be a pair (inputs, target) or a mapping, not a {found}")


def _moved(nest: Any, device: torch.device) -> Any:
    return tree_map(lambda leaf: leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf, nest)


def _length(inputs: Any, target: Any) -> int:
    for leaf in tree_leaves((target, inputs)):
        if isinstance(leaf, Tensor) and leaf.dim():
            return len(leaf)
    raise ValueError("a mini-batch holds no tensor to take its size from; pass count=")


@contextmanager
def _buffers_restored_on_error(model: nn.Module) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.detach().to("cpu", copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    except BaseException:
        for module, name, buffer, value in saved:
            setattr(module, name, buffer)
            buffer.data.copy_(value)
        raise


@contextmanager
def _twice_differentiable_kernels(model: nn.Module) -> Iterator[None]:
    """Turn off fused attention and cuDNN's RNNs, which have no second derivative."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with _unfused_attention, _without_cudnn if is_recurrent else nullcontext():
        yield


@Switch
def _unfused_attention() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH):
        yield


@Switch
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    yield
    torch.backends.cudnn.enabled = enabled
