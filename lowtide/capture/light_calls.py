"""Calls of a module that are not worth compiling: they take no gradient, and little memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dataless import has_data
from lowtide.compat.dispatch import tree_leaves
from lowtide.hosting.tensor import Hosted
from lowtide.options import Options
from lowtide.policy import policy
from lowtide.remarks import Refusal
from lowtide.runtime.held import usable_bytes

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
    holders = [leaf for leaf in leaves if _may_hold_state(leaf)]
    if holders and not options.has_limit:
        return _generation(holders[0])
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    if not weights:
        return None
    held = sum(weight.nbytes for weight in weights if not isinstance(weight, Hosted))
    widest = max(max(weight.shape, default=1) for weight in weights)
    tensors += [each for holder in holders for each in vars(holder).values() if isinstance(each, Tensor)]
    nbytes = max(_widened_bytes(tensor, widest) for tensor in tensors)
    if nbytes >= policy().light_share * (_limit(options, weights[0], held) - held):
        return None
    if holders:
        return _generation(holders[0])
    if nbytes < max(policy().light_bytes, policy().light_share * held):
        return Refusal("light_calls", "a small call without gradients runs eagerly", hint=_HINT)
    return None


def _generation(holder: Any) -> Refusal:
    reason = f"a call that takes a {type(holder).__name__} and no gradient is a step of generation, and runs eagerly"
    return Refusal("light_calls", reason, hint=_HINT)


def _limit(options: Options, weight: Tensor, held: int) -> float:
    if options.budget == "auto":
        return usable_bytes(weight.device, held, has_data=has_data(weight))
    return options.budget if isinstance(options.budget, int) else math.inf


def _may_hold_state(leaf: Any) -> bool:
    """As a cache of keys and values does. Its shapes change at every token."""
    return hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor) and not callable(leaf)


def _widened_bytes(tensor: Tensor, widest: int) -> int:
    """The float32 bytes if the widest weight met each token, or each row of features."""
    rows = math.prod(tensor.shape[:-1]) if tensor.is_floating_point() and tensor.ndim < 4 else tensor.numel()
    return 4 * max(rows * widest, tensor.numel())
