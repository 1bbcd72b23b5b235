"""bitsandbytes has a custom op for each kernel. Described, they can be recomputed, and run on a few tokens."""

from __future__ import annotations

import math
from typing import Any

import bitsandbytes  # noqa: F401  (it defines the ops)
import torch
from torch import Tensor

from lowtide.graph.ops.describe import describe_op


def _flops(tokens: Tensor, codes: Tensor, shape: list[int], *_: Any) -> int:
    return 2 * tokens.numel() * shape[0]


def _whole_weight(tokens: Tensor, codes: Tensor, shape: list[int], *_: Any) -> int:
    """For more than a few tokens, the op dequantises the weight and calls a plain matmul."""
    return math.prod(shape) * tokens.itemsize


_DESCRIPTIONS: dict[str, dict[str, Any]] = {
    "dequantize_4bit": {},
    "dequantize_blockwise": {},
    "gemm_4bit": {"split": "..._, __, _, _, _, _,  -> ..._", "flops": _flops, "scratch": _whole_weight},
    "int8_scaled_mm": {"flops": lambda a, b, *_: 2 * a.numel() * len(b)},
    "int8_vectorwise_dequant": {},
}

for _name, _description in _DESCRIPTIONS.items():
    if hasattr(torch.ops.bitsandbytes, _name):  # `gemm_4bit` is missing from older releases
        describe_op(getattr(torch.ops.bitsandbytes, _name).default, pure=True, **_description)
