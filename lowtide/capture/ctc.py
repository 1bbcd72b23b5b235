"""`ctc_loss` as ops whose shapes do not depend on data.

ATen's op also returns a table as wide as the longest label, for its backward. Here backward fills that table again,
which takes little time beside the gradient of every class.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_ARGUMENTS = (
    "Tensor log_probs, Tensor targets, Tensor frames, Tensor letters, Tensor? starts, int blank, bool zero_infinity"
)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """It stands for `F.ctc_loss` on a batch."""
    if torch.is_autocast_enabled(log_probs.device.type) and log_probs.element_size() < 4:
        log_probs = log_probs.float()
    starts = None
    if targets.dim() == 1:
        aten._assert_async.msg(target_lengths.sum() == len(targets), "the target lengths must add up to the targets")
        starts = target_lengths.cumsum(0) - target_lengths
    given = log_probs, targets, input_lengths, target_lengths, starts
    losses = torch.ops.lowtide.bounded_ctc_loss(*given, blank, zero_infinity)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == "mean":
        return (losses / target_lengths.to(losses.device, losses.dtype).clamp_min(1)).mean()
    return losses.sum() if reduction == "sum" else losses


def _for_aten(log_probs: Tensor, targets: Tensor, frames: Tensor, letters: Tensor, starts: Tensor | None) -> list[Any]:
    if starts is not None and len(starts):  # these may be only some of the samples
        targets = targets[int(starts[0]) : int(starts[-1] + letters[-1])]
    return [log_probs, targets.to(log_probs.device, torch.long), frames.tolist(), letters.tolist()]


def _forward(*args: Any) -> Tensor:
    return aten._ctc_loss(*_for_aten(*args[:5]), *args[5:])[0]


def _backward(gradient: Tensor, *args: Any) -> Tensor:
    given = _for_aten(*args[:5])
    return aten._ctc_loss_backward(gradient, *given, *aten._ctc_loss(*given, *args[5:]), *args[5:])


def _losses_like(log_probs: Tensor, targets: Tensor, frames: Tensor, letters: Tensor, *_: Any) -> Tensor:
    """The checks also tell the tracer that these are all one size, where it changes."""
    for each in (frames, letters, *[targets] * (targets.dim() == 2)):
        torch._check(each.shape[0] == log_probs.shape[1], lambda: "each sample needs its targets and its two lengths")
    return log_probs.new_empty(log_probs.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.lowtide.bounded_ctc_loss_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 6


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define(f"bounded_ctc_loss({_ARGUMENTS}) -> Tensor")
_library.define(f"bounded_ctc_loss_backward(Tensor gradient, {_ARGUMENTS}) -> Tensor")
_library.impl("bounded_ctc_loss", _forward, "CompositeExplicitAutograd")
_library.impl("bounded_ctc_loss_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::bounded_ctc_loss", _losses_like, lib=_library)
torch.library.register_fake("lowtide::bounded_ctc_loss_backward", lambda _, x, *__: x.new_empty(x.shape), lib=_library)
torch.library.register_autograd("lowtide::bounded_ctc_loss", _gradients, setup_context=_save, lib=_library)
