"""Sends numbers, such as an optimizer's bias corrections, from the host to an accelerator without a sync.

Copying a scalar tensor makes the host wait for all the work that is queued on the device. Filling a device tensor with
the number does not.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from lowtide.graph.host_scalars import copies_host_scalar
from lowtide.graph.ir import Op, Value


def without_waiting(op: Op) -> Op:
    if not copies_host_scalar(op):
        return op
    if op.name == "where":  # unlike arithmetic, it copies such an operand to the device first
        return op.but(target=partial(_where, op.result.device))
    return op.but(target=partial(_filled, op.result), args=op.args[:1], kwargs={})


def _where(device: torch.device, *operands: Tensor, **out: Tensor) -> Tensor:
    condition, a, b = (torch.full_like(x, x.item(), device=device) if x.is_cpu else x for x in operands)
    return torch.where(condition, a, b, **out)


def _filled(result: Value, scalar: Tensor) -> Tensor:
    return torch.full(scalar.shape, scalar.to(result.dtype).item(), dtype=result.dtype, device=result.device)
