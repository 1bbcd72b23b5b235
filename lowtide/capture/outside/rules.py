"""Which calls can wait in a record, and what their results will look like."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.capture.outside.memory import Memory, Record, Width
from lowtide.compat.autograd import is_differentiated_as_usual, is_in_backward
from lowtide.compat.dispatch import OpOverload, tree_leaves
from lowtide.compat.schemas import traits_of
from lowtide.execute.on_demand import OnDemandTensor
from lowtide.graph.ops import Kind, info_of
from lowtide.policy import policy

aten = torch.ops.aten

# These tell one layout from another, and a compiled record keeps only the values.
_READING_LAYOUTS = (aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten._reshape_alias)


class Unrecordable(Exception):
    """Its text says what needs the tensor."""


def check_op(op: OpOverload, first: Memory | None, is_first_trained: bool, memories: Sequence[Memory]) -> None:
    """`first` is the memory of the first argument, if it waits. `memories` are those of all that do."""
    traits, name = traits_of(op), op.overloadpacket.__name__
    if op.namespace != "aten" or traits.ordered or op.overloadpacket in _READING_LAYOUTS:
        raise Unrecordable(name)
    if traits.random:
        raise Unrecordable(f"{name}, which draws random numbers")
    if traits.aliases_first and not traits.written:
        if first is None:
            raise Unrecordable(name)
        return
    if traits.written:
        is_hidden = first is not None and first.requires_grad and not (torch.is_grad_enabled() and is_first_trained)
        is_plain = [position for position, _ in traits.written] == [0] and torch.Tag.inplace_view not in op.tags
        if first is None or is_hidden or not is_plain or first.width is not width_of(memories):
            raise Unrecordable(name)
    if is_in_backward() or not is_differentiated_as_usual():
        raise Unrecordable(f"{name}, in a backward, a checkpoint or a hand-written autograd function")
    if info_of(op).kind in (Kind.PRODUCT, Kind.HEAVY) and width_of(memories) is not Width.OPERAND:
        raise Unrecordable(name)


def check_room(name: str, records: Sequence[Record], width: Width, plain: Sequence[Tensor]) -> None:
    """`plain` are the operands that would have to be copied."""
    if any(record.calls >= policy().longest_record for record in records):
        raise Unrecordable(f"{name}, after {policy().longest_record} recorded calls")
    if width is Width.WIDE and any(record.runs >= policy().most_head_runs for record in records):
        raise Unrecordable(f"{name}, after its head has run {policy().most_head_runs} times")
    if width is Width.WIDE and len(records[0].site.structures) >= policy().most_structures:
        raise Unrecordable(f"{name}, since what is done to it keeps changing")
    for tensor in plain:
        is_ordinary = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, OnDemandTensor)
        if not is_ordinary or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_complex():
            raise Unrecordable(f"{name}, with a {tensor.layout} {type(tensor).__name__}")
    if sum(without_repeats(tensor).nbytes for tensor in plain) > records[0].room:
        raise Unrecordable(f"{name}, whose other operands are too large to copy")


def width_of(memories: Sequence[Memory]) -> Width:
    """That of the widest."""
    widths = {memory.width for memory in memories}
    return next(width for width in (Width.WIDE, Width.OPERAND, Width.SMALL) if width in widths)


def foreseen(op: OpOverload, args: Any, kwargs: Mapping[str, Any], device: torch.device) -> Any:
    """The result of `op` on meta arguments. If that fails, the real op raises eager's error, or needs the values."""
    name = op.overloadpacket.__name__
    if kwargs.get("device") not in (None, device) or kwargs.get("pin_memory"):
        raise Unrecordable("a copy to another device")
    try:
        result = op(*args, **{key: x for key, x in kwargs.items() if key != "device"})
    except Exception:
        raise Unrecordable(name) from None
    results = tree_leaves(result)
    if not results or not all(isinstance(x, Tensor) and x.is_meta and x.layout is torch.strided for x in results):
        raise Unrecordable(name)
    if any(x.is_complex() or x.is_neg() for x in results):
        raise Unrecordable(name)
    return result


def width_after(results: Sequence[Tensor], operands: Sequence[tuple[Tensor, Width]], name: str) -> Width:
    """The width of new `results`. `operands` are those that wait."""
    made = max(result.numel() for result in results)
    if wide := [like.numel() for like, width in operands if width is Width.WIDE]:
        return Width.SMALL if made <= policy().small_result * max(wide) else Width.WIDE
    if inputs := [like.numel() for like, width in operands if width is Width.OPERAND]:
        return Width.OPERAND if made in inputs and name in ("_to_copy", "clone") else Width.WIDE
    if made > sum(like.numel() for like, _ in operands) / policy().small_result:
        raise Unrecordable(name)
    return Width.SMALL


def without_repeats(tensor: Tensor) -> Tensor:
    """The part of an expanded tensor that expands to all of it."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
