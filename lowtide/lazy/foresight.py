"""What an op will give, before it has run.

Meta kernels know shapes and types. But they accept some types and numbers that the real kernels refuse, and may lay
out a result in another order. So the real kernel runs too, on at most two elements along each dimension.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import OpOverload, tree_leaves, tree_map
from lowtide.compat.schemas import argument_names, traits_of
from lowtide.graph.ops import Kind, info_of
from lowtide.graph.sizes import memory_order
from lowtide.graph.trials import attempt, tiny_tensor
from lowtide.lazy.rules import Unrecordable


def on_meta_tensors(op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """If this fails, the real op raises eager's error, or needs the values."""
    name = op.overloadpacket.__name__
    try:
        result = op(*args, **kwargs)
    except Exception:
        raise Unrecordable(name) from None
    results = tree_leaves(result)
    if not results or not all(isinstance(x, Tensor) and x.is_meta and x.layout is torch.strided for x in results):
        raise Unrecordable(name)
    if any(x.is_complex() or x.is_neg() for x in results):
        raise Unrecordable(name)
    return result


def foreseen(op: OpOverload, args: Any, kwargs: Mapping[str, Any], device: torch.device) -> Any:
    """The result of `op` on `device`, as meta tensors. `args` and `kwargs` have meta tensors too."""
    name, is_pointwise = op.overloadpacket.__name__, info_of(op).kind is Kind.POINTWISE
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_elementwise_write = traits_of(op).written and {"dim", "indices"}.isdisjoint(argument_names(op))
    if is_elementwise_write and not all(_expands_to(x, args[0]) for x in operands):
        raise Unrecordable(name)
    result = on_meta_tensors(op, args, kwargs)
    # Zero is a valid index, and one a valid divisor.
    fill = 1 if is_pointwise else 0
    tiny = attempt(op, args, kwargs, lambda x: _tiny(x, fill, device) if isinstance(x, Tensor) else x)
    if not isinstance(tiny, Exception):
        return tree_map(_in_the_order_of, result, tiny)
    # Other ops take sizes and positions, which the tiny operands do not have. Few of them take every type.
    if is_pointwise or isinstance(tiny, NotImplementedError) or not operands[0].is_floating_point():
        raise Unrecordable(name)
    return result


def _expands_to(operand: Tensor, target: Tensor) -> bool:
    pairs = zip(reversed(operand.shape), reversed(target.shape), strict=False)
    return operand.ndim <= target.ndim and all(size in (1, wanted) for size, wanted in pairs)


def _tiny(like: Tensor, fill: int, device: torch.device) -> Tensor:
    return tiny_tensor(like.shape, like.dtype, device, like.stride(), fill)


def _in_the_order_of(like: Tensor, tiny: Tensor) -> Tensor:
    if like.ndim != tiny.ndim or any(
        (size > 1) != (small > 1) for size, small in zip(like.shape, tiny.shape, strict=True)
    ):
        return like
    order = memory_order(tiny.stride())
    wanted, present = ([dim for dim in each if like.shape[dim] > 1] for each in (order, memory_order(like.stride())))
    return like if wanted == present else torch.empty_permuted(like.shape, order, dtype=like.dtype, device="meta")
