"""Which ops copy a single number from the host to an accelerator."""

from __future__ import annotations

import torch

from lowtide.graph.ir import Op

_MOVES = (torch.ops.aten._to_copy.default, torch.ops.prims.device_put.default)


def moves_host_scalar(op: Op) -> bool:
    return op.target in _MOVES and _reads_host_scalar(op)


def copies_host_scalar(op: Op) -> bool:
    """Whether it does so as an ATen call. A generated `where` takes the number as an argument."""
    return moves_host_scalar(op) or (op.name == "where" and _reads_host_scalar(op))


def _reads_host_scalar(op: Op) -> bool:
    return op.result.device.type != "cpu" and any(x.device.type == "cpu" and x.numel == 1 for x in op.operands)
