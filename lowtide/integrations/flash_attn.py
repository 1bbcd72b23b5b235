"""flash-attn's attention treats the samples of a batch separately, and without dropout it can be recomputed."""

from __future__ import annotations

from typing import Any

import torch
from flash_attn.flash_attn_interface import FlashAttnFunc, FlashAttnVarlenFunc
from torch import Tensor

from lowtide.capture.described import describe_function


def _is_plain(dropout: float, scale: Any, causal: bool, window: Any, cap: float, slopes: Any, *rest: Any) -> bool:
    """Not with slopes, which have one of two shapes, or for a call that also returns the probabilities."""
    return dropout == 0 and slopes is None and not rest[1]


def _result(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return torch.empty((*queries.shape[:-1], values.shape[-1]), dtype=queries.dtype, device=queries.device)


describe_function(
    FlashAttnFunc,
    when=lambda queries, keys, values, *options: _is_plain(*options),
    split="b___, b___, b___ -> b___",
    results=_result,
    flops=lambda queries, keys, *_: 4 * queries.numel() * keys.shape[1],
)
# Offsets say where each sequence lies, so packed sequences stay whole.
describe_function(
    FlashAttnVarlenFunc,
    when=lambda *arguments: _is_plain(*arguments[7:]),
    results=_result,
    flops=lambda queries, keys, values, starts, *_: 4 * queries.numel() * len(keys) // max(1, len(starts) - 1),
)
