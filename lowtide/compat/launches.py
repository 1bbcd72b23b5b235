"""How a traced graph calls a user's Triton kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional, triton_kernel_wrapper_mutation
from torch._prims_common import clone_preserve_strides

TRACED_LAUNCH = triton_kernel_wrapper_functional


def launch(
    *, kwargs: Mapping[str, Any], tensors_to_clone: list[str], blanks: Mapping[str, Any], **kernel: Any
) -> list[Tensor]:
    """Gives the tensors that the kernel writes. Those in `blanks` are allocated from a layout, and the rest copied."""
    written = {name: clone_preserve_strides(kwargs[name]) for name in tensors_to_clone if name not in blanks}
    for name, (shape, stride, dtype, device) in blanks.items():
        written[name] = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    triton_kernel_wrapper_mutation(kwargs={**kwargs, **written}, **kernel)
    return [written[name] for name in tensors_to_clone]
