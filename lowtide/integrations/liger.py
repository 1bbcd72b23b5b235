"""Liger's kernels for a layer treat tokens separately. They work in place, so they are given copies."""

from __future__ import annotations

from typing import Any

import torch
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

from lowtide.capture.described import describe_function


def _like_the_first(first: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(first)


for _function, _split in (
    (LigerRMSNormFunction, "..._, _ -> ..._"),
    (LigerLayerNormFunction, "..._, _, _ -> ..._"),
    (LigerSiLUMulFunction, "..._, ..._ -> ..._"),
    (LigerGELUMulFunction, "..._, ..._ -> ..._"),
):
    describe_function(_function, split=_split, results=_like_the_first, overwrites=True)

describe_function(
    LigerRopeFunction,
    split="b_t_, b_t_, bt_, bt_, __ -> b_t_, b_t_",
    results=lambda queries, keys, *_: (torch.empty_like(queries), torch.empty_like(keys)),
    overwrites=True,
)
