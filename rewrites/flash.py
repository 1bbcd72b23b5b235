"""A causal call of CUDA's memory-efficient attention as one of flash attention, which eager prefers.

Forward and backward keep the efficient kernel's operands and results, so either can be replaced without the other.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide.graph.ir import Op
from lowtide.graph.kinds import is_low_precision
from lowtide.proposals import Context
from lowtide.target.devices import target_of

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_efficient_attention.default
_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
# The widest head whose backward runs on every card that has the kernel.
_WIDEST = 192


def suits_flash(op: Op) -> bool:
    if op.target not in (_FORWARD, _BACKWARD):
        return False
    gpu, switches = target_of(op.result.device).gpu, torch.backends.cuda
    if gpu is None or gpu.maker != "nvidia" or not (8, 0) <= gpu.capability <= (12, 1):
        return False
    if not (switches.is_flash_attention_available() and switches.flash_sdp_enabled()):
        return False
    tensors = [op.named[name] for name in ("query", "key", "value")]
    width = tensors[0].shape[-1]
    if not isinstance(width, int) or width % 8 or width > _WIDEST:
        return False
    return all(is_low_precision(x) and x.shape[-1] == width and x.stride[-1] == 1 for x in tensors)


def flash_for(op: Op, context: Context) -> list[Op]:
    """Ops that define the results of `op`, which is causal and has neither a mask nor dropout."""
    builder, named = context.builder(op.origin), op.named
    tensors = [named[name] for name in ("query", "key", "value")]
    if op.target is _FORWARD:
        notes = op.results[1]
        results = builder.trace(_forward, *tensors, named["scale"], notes.shape[-1] if notes else 0)
        results += [x and builder.trace(_unread, x.shape, x.dtype, x.device) for x in op.results[2:]]
    else:
        saved = named["out"], named["logsumexp"]
        results = builder.trace(_backward, named["grad_out_"], *tensors, *saved, named["scale"])
    for old, new in zip(op.results, results, strict=False):
        if old is not None:
            builder.define(old, new)
    return builder.ops


def _forward(query: Tensor, key: Tensor, value: Tensor, scale: float | None, padded: int) -> list[Tensor]:
    """The efficient kernel pads each row's logsumexp to whole tiles, or leaves it out."""
    out, logsumexp, *_ = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True, scale=scale)
    return [out, F.pad(logsumexp, (0, padded - query.shape[2]), value=torch.inf)]


def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, scale: float | None
) -> list[Tensor]:
    length = query.shape[2]
    saved = out, logsumexp.narrow(2, 0, length).contiguous(), None, None, length, length
    seeds = [_unread(shape, torch.uint64, query.device) for shape in ((2,), ())]
    backward = aten._scaled_dot_product_flash_attention_backward
    return list(backward(gradient, query, key, value, *saved, 0.0, True, *seeds, scale=scale))


def _unread(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A seed, which a kernel without dropout never reads."""
    return torch.empty(shape, dtype=dtype, device=device)
