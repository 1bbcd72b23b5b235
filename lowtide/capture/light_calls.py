"""Calls of a module that are not worth compiling: they take no gradient, and little memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import tree_leaves
from lowtide.options import Options
from lowtide.policy import policy
from lowtide.remarks import Refusal

_HINT = 'disable=["light_calls"] compiles it'


@torch.compiler.disable
def why_light(module: nn.Module, args: Any, kwargs: Mapping[str, Any], options: Options) -> Refusal | None:
    """None if the call is to be compiled."""
    if torch.is_grad_enabled() or options.shard_size is not None or not options.allows("light_calls"):
        return None
    leaves = [
        x for leaf in tree_leaves((args, kwargs)) for x in (leaf.values() if isinstance(leaf, Mapping) else [leaf])
    ]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not tensors:
        return None
    if state := next((type(leaf).__name__ for leaf in leaves if _may_hold_state(leaf)), None):
        reason = f"a call that takes a {state} and no gradient is a step of generation, and runs eagerly"
        return Refusal("light_calls", reason, hint=_HINT)
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    held, widest = sum(weight.nbytes for weight in weights), max((max(x.shape, default=1) for x in weights), default=0)
    limit = max(policy().light_bytes, policy().light_share * held)
    if isinstance(options.budget, int):
        limit = min(limit, policy().light_share * (options.budget - held))
    if widest and max(_widened_bytes(tensor, widest) for tensor in tensors) < limit:
        return Refusal("light_calls", "a small call without gradients runs eagerly", hint=_HINT)
    return None


def _may_hold_state(leaf: Any) -> bool:
    """As a cache of keys and values does. Its shapes change at every token."""
    return hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor) and not callable(leaf)


def _widened_bytes(tensor: Tensor, widest: int) -> int:
    """The float32 bytes if the widest weight met each token, or each row of features."""
    rows = math.prod(tensor.shape[:-1]) if tensor.is_floating_point() and tensor.ndim < 4 else tensor.numel()
    return 4 * max(rows * widest, tensor.numel())
