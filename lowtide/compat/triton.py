"""Whether Inductor can generate a GPU's kernels here."""

from __future__ import annotations

from functools import cache

import torch
from torch._dynamo.device_interface import get_interface_for_device
from torch.utils._triton import has_triton, triton_backend


@cache
def triton_obstacle(device: torch.device, *, in_bfloat16: bool) -> str | None:
    if device.type not in ("cuda", "xpu"):  # other devices have code generators of their own
        return None
    if not has_triton():
        return "Triton is not installed, or does not support this card"
    try:
        triton_backend()  # it builds its launcher with a C compiler
    except Exception as error:
        return "Triton cannot start: " + str(error).strip().partition("\n")[0].rstrip(".")
    if in_bfloat16 and not get_interface_for_device(device).is_bf16_supported(including_emulation=False):
        return "Triton has no bfloat16 on this card"
    return None
