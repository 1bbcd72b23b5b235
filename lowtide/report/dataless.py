"""Lets a step run on meta or fake tensors, so that `explain` can plan it without memory."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.capture.overrides import running_eagerly
from lowtide.compat.dataless import answering_reads, as_fake, gpu_attention, in_mode_of
from lowtide.origins import is_the_users, short_path
from lowtide.remarks import Refusal, note_refusal
from lowtide.target.devices import Target, planning_for, target_of
from lowtide.target.gpus import Gpu


@contextmanager
def without_data(tensors: Sequence[Tensor], optimizers: Sequence[Optimizer], card: Gpu | None = None) -> Iterator[None]:
    """A step on meta tensors is planned for a GPU, or for `card`, and one on fake tensors for their own device."""
    with ExitStack() as stack:
        if metas := [tensor for tensor in tensors if tensor.is_meta]:
            gpu = Target(card) if card else target_of(torch.device("cuda"))
            for context in (as_fake(metas), planning_for(gpu), gpu_attention()):
                stack.enter_context(context)
        stack.enter_context(in_mode_of(tensors))
        stack.enter_context(answering_reads(tensors, _guess))
        for optimizer in optimizers:
            if not optimizer.state:
                _create_state(optimizer)
        yield


def _guess(tensor: Tensor) -> bool | float:
    guess = False if tensor.dtype is torch.bool else 1.0 if tensor.is_floating_point() else 1
    frames = takewhile(lambda frame: frame.name != "explain", reversed(traceback.extract_stack()))
    frame = next((frame for frame in frames if is_the_users(frame.filename)), None)
    source = f"{short_path(frame.filename)}:{frame.lineno}" if frame else ""
    hint = "if the code branches on it, the report is for that branch"
    note_refusal(Refusal("data", f"a tensor without data was read as {guess}", source, hint))
    return guess


def _create_state(optimizer: Optimizer) -> None:
    """Create the optimizer's state with an eager step on dummy gradients, so that only one step is compiled."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    gradients = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        with running_eagerly():
            type(optimizer).step(optimizer)
    except Exception:  # it wants a closure or sparse gradients, say. Then the step itself creates the state.
        optimizer.state.clear()
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
