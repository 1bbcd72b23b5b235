"""Memory that an ATen kernel takes while it runs, beyond its results."""

from __future__ import annotations

from typing import Any

import torch

from lowtide.graph.intrinsics import Replay
from lowtide.graph.ir import Op, Value, leaves, map_leaves
from lowtide.graph.ops import info
from lowtide.graph.sizes import Sizes
from lowtide.target.devices import target_of
from lowtide.target.scratch import cpu, cuda


def scratch_bytes(op: Op, sizes: Sizes) -> int:
    if isinstance(op.target, Replay):  # the draw's own, and the generator's present state
        state, *args = op.args
        return state.nbytes(sizes) + scratch_bytes(op.but(target=op.target.draw, args=tuple(args)), sizes)
    if not any(value.dtype for value in op.operands) or not op.values or not op.result.dtype:
        return 0
    if callable(own := info(op).scratch):
        return own(op, sizes)
    return (cpu if target_of(op.result.device).is_cpu else cuda).scratch_bytes(op, sizes)


def scratch_of_call(device: torch.device, target: Any, args: Any, kwargs: dict[str, Any], results: Any) -> int:
    """The same for a call on tensors, as if they were on `device`."""
    op = op_of_call(device, target, args, kwargs, results)
    return 0 if op.is_view else scratch_bytes(op, {})


def op_of_call(device: torch.device, target: Any, args: Any, kwargs: dict[str, Any], results: Any) -> Op:
    def as_value(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return Value("", tuple(leaf.shape), leaf.stride(), leaf.dtype, device) if is_tensor else leaf

    values = tuple(as_value(each) for each in leaves(results) if isinstance(each, torch.Tensor))
    return Op(target, map_leaves(args, as_value), map_leaves(kwargs, as_value), values)
