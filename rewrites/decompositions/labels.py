"""`nll_loss` in terms of ops that can be sharded and fused, with eager's error for a label out of range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowtide.target.devices import target_of

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


def _checked_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    # A generated kernel would abort the process, or wrap a negative label around.
    valid = ((labels >= 0) & (labels < classes)) | (labels == ignore_index)
    if labels.device.type != "cpu":
        aten._assert_async.msg(valid.all(), "a target of nll_loss is out of bounds")
    elif not valid.all():
        raise IndexError(f"Target {int(labels[~valid][0])} is out of bounds.")
    return labels.clone()


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("checked_labels(Tensor labels, SymInt classes, SymInt ignore_index) -> Tensor")
_library.impl("checked_labels", _checked_labels, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::checked_labels", lambda labels, *_: torch.empty_like(labels), lib=_library)
CHECKED_LABELS = torch.ops.lowtide.checked_labels.default


def _classes(scores: Tensor, labels: Tensor, ignore_index: int) -> tuple[int, Tensor, Tensor]:
    """The dimension of the classes; then which labels count, and their indices, both with a 1 at that dimension."""
    dim = min(1, scores.dim() - 1)
    labels = CHECKED_LABELS(labels.long(), scores.shape[dim], ignore_index)
    labels = labels.reshape(1) if scores.dim() == 1 else labels.unsqueeze(dim)
    counts = labels != ignore_index
    return dim, counts, torch.where(counts, labels, 0)


def nll_loss(
    scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    dim, counts, index = _classes(scores, labels, ignore_index)
    losses = -scores.gather(dim, index)
    if weight is None:
        total = counts.sum().to(scores.dtype)
    else:
        weights = torch.where(counts, weight[index], 0)
        losses, total = losses * weights, weights.sum()
    losses = torch.where(counts, losses, 0).squeeze(dim)
    if reduction == _NONE:
        return losses, total if scores.dim() == 1 else scores.new_zeros(())
    # The sum may not fit in float16 where the mean does, and in float32 it would be a rounding or two off eager's.
    widens = scores.dtype is torch.float32 and target_of(scores.device).has_float64
    exact = torch.float64 if widens else torch.promote_types(scores.dtype, torch.float32)
    if reduction != _MEAN:
        return losses.sum(dtype=exact).to(scores.dtype), total
    divisor = counts.sum() if weight is None else weights.sum(dtype=exact)
    return (losses.sum(dtype=exact) / divisor).to(scores.dtype), total


def nll_loss_backward(
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    dim, counts, index = _classes(scores, labels, ignore_index)
    if reduction == _MEAN:
        gradient = gradient / total
    elif reduction == _NONE and scores.dim() > 1:
        gradient = gradient.unsqueeze(dim)
    if weight is not None:
        gradient = gradient * weight[index]
    classes = torch.arange(scores.shape[dim], device=scores.device).view([-1, *[1] * (scores.dim() - dim - 1)])
    return torch.where(classes == index, torch.where(counts, -gradient, 0), 0)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.nll_loss_forward.default: nll_loss,
    aten.nll_loss2d_forward.default: nll_loss,
    aten.nll_loss_backward.default: nll_loss_backward,
    aten.nll_loss2d_backward.default: nll_loss_backward,
}
