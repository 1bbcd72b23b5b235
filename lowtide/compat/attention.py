"""Attention on tensors without data, through the kernel that CUDA would choose."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten


def attention_as_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    choose = kernel_of_this_card if torch.cuda.is_available() else kernel_of_an_h100
    kernel = choose(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if kernel == SDPBackend.FLASH_ATTENTION:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), float("-inf"))
    if kernel == SDPBackend.MATH:
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    if kernel == SDPBackend.CUDNN_ATTENTION:
        fused = aten._scaled_dot_product_cudnn_attention
    else:
        fused = aten._scaled_dot_product_efficient_attention
        attn_mask = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
    return fused(query, key, value, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]


def kernel_of_this_card(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, grouped: bool
) -> SDPBackend:
    """Ask torch, with tensors on the card that have one row of memory each."""

    def probe(like: Tensor) -> Tensor:
        shape = list(map(_present, like.shape))
        row = torch.empty(shape[-1], dtype=like.dtype, device="cuda")
        return row.expand(shape).requires_grad_(like.requires_grad)

    with _disable_current_modes():
        tensors = [None if tensor is None else probe(tensor) for tensor in (query, key, value, mask)]
        return SDPBackend(aten._fused_sdp_choice(*tensors, dropout, is_causal, enable_gqa=grouped))


def kernel_of_an_h100(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, grouped: bool
) -> SDPBackend:
    """torch 2.11's choice. tests/gpu/test_planning.py compares it with torch's own."""
    if query.dim() != 4 or query.dtype is torch.float64:
        return SDPBackend.MATH
    (_, heads, queries, width), (_, key_heads, keys, value_width) = (map(_present, x.shape) for x in (query, value))
    is_narrow = query.itemsize == 2 and max(width, value_width) <= 256
    is_aligned = all(size * query.itemsize % 16 == 0 for size in (width, value_width))
    switches = torch.backends.cuda
    if switches.cudnn_sdp_enabled() and is_narrow and is_aligned and keys > 1 and not _is_trained(mask):
        return SDPBackend.CUDNN_ATTENTION
    is_plain = mask is None and width == value_width and (queries == keys or not is_causal)
    if switches.flash_sdp_enabled() and is_narrow and is_plain:
        return SDPBackend.FLASH_ATTENTION
    if switches.mem_efficient_sdp_enabled() and is_aligned and heads == key_heads:
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH


def _is_trained(mask: Tensor | None) -> bool:
    return mask is not None and mask.requires_grad


def _present(size: Any) -> int:
    """The value of a size in this call, without fixing a symbolic one to it."""
    return int(size.node.hint) if isinstance(size, torch.SymInt) else size
