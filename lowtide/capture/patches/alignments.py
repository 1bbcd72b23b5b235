"""Keeps `ctc_loss` in the graph. Dynamo would end the graph at it, since one of its results has a shape from data."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable

from lowtide.capture.ctc import ctc_loss
from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, inline, intercepts, python_function

_REDUCTIONS = ("none", "mean", "sum")


@intercepts(InstructionTranslatorBase, "call_function", Reach.BACKWARD)
def _call_bounded(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    if python_function(callee)[0] is F.ctc_loss and _is_usual(args, kwargs):
        tx.push(inline(tx, ctc_loss, args, kwargs))
    else:
        call(tx, callee, args, kwargs)


def _is_usual(args: Arguments, kwargs: Keywords) -> bool:
    """A batch, with its lengths in tensors. Eager gives int32 labels to cuDNN, whose results differ."""
    try:
        given = inspect.signature(ctc_loss).bind(*args, **kwargs).arguments
    except TypeError:
        return False
    tensors = [each.realize() for each in list(given.values())[:4]]
    if not all(isinstance(each, TensorVariable) for each in tensors):
        return False
    scores, labels, *lengths = tensors
    is_for_cudnn = scores.device.type == "cuda" and labels.dtype is torch.int32
    is_batch = scores.ndim == 3 and all(each.ndim == 1 and not each.dtype.is_floating_point for each in lengths)
    is_known = "reduction" not in given or given["reduction"].as_python_constant() in _REDUCTIONS
    return is_batch and is_known and not is_for_cudnn
