"""Which calls can wait in a record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import OpOverload, tree_leaves
from lowtide.compat.schemas import bind_arguments, traits_of
from lowtide.graph.domains import IndexRange, are_within, divides_integers, index_ranges
from lowtide.graph.ops import info_of
from lowtide.lazy.memory import Memory, Record, records_of
from lowtide.lazy.programs import DEFERRED
from lowtide.lazy.sources import without_repeats
from lowtide.policy import policy

aten = torch.ops.aten


class Unrecordable(Exception):
    """Its text says what needs the tensor."""


def is_view(op: OpOverload) -> bool:
    """Whether `op` gives a view that a compiled record can repeat. That keeps values, and not places in storage."""
    is_aliasing = op.namespace == "aten" and traits_of(op).is_view
    return is_aliasing and not info_of(op).reads_storage and op is not aten._reshape_alias.default


def can_wait(op: OpOverload) -> bool:
    traits = traits_of(op)
    writes_only_its_first = [position for position, _ in traits.written] in ([], [0])
    return info_of(op).can_wait and writes_only_its_first and not traits.random


def reads_no_contents(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return op.namespace == "aten" and not traits_of(op).written and (name.endswith("_like") or name.startswith("new_"))


def is_small(results: Sequence[Tensor], records: Sequence[Record]) -> bool:
    widest = max(record.like.numel() for record in records)
    return max(result.numel() for result in results) <= policy().small_result * widest


def check_write(name: str, target: Tensor, memory: Memory, others: Sequence[Memory]) -> None:
    """`others` are the memories of the other lazy operands. Real kernels refuse some overlaps that meta ones allow."""
    if memory in others or 0 in target.stride():
        raise Unrecordable(name)
    if memory.requires_grad and not (torch.is_grad_enabled() and target.requires_grad):
        raise Unrecordable(f"{name}, which autograd does not see")


def check_room(name: str, memories: Sequence[Memory], plain: Sequence[Tensor]) -> None:
    """`plain` are the operands that would have to be copied."""
    records = records_of(memories)
    if any(record.calls >= policy().longest_record for record in records):
        raise Unrecordable(f"{name}, after {policy().longest_record} recorded calls")
    check_ordinary(name, plain)
    widest = max(*(memory.like.nbytes for memory in memories), *(record.like.nbytes for record in records))
    copied = max(memory.copied for memory in memories) + sum(without_repeats(tensor).nbytes for tensor in plain)
    # A deferred output has no loss to save, so it is not worth a copy of a wide tensor, or the compilation.
    is_idle = all(record.site.rule == DEFERRED for record in records) and bool(plain) and not is_small(plain, records)
    if is_idle or copied > policy().most_copied * widest:
        raise Unrecordable(f"{name}, whose other operands are too large to copy")


def check_ordinary(name: str, plain: Sequence[Tensor]) -> None:
    for tensor in plain:
        is_ordinary = type(tensor) in (Tensor, nn.Parameter) or hasattr(tensor, "_lazy_memory")
        is_special = tensor.is_meta or tensor.is_complex() or tensor.is_nested or tensor.is_quantized
        if not is_ordinary or tensor.layout is not torch.strided or is_special:
            raise Unrecordable(f"{name}, with a {tensor.layout} {type(tensor).__name__}")


def why_not_again(memories: Sequence[Memory]) -> str | None:
    """None if their heads may run once more."""
    records = records_of(memories)
    if any(record.runs_left <= 0 for record in records):
        return "since its head may not run again"
    if any(record.site.keeps_changing for record in records):
        return "since what is done to it keeps changing"
    return None


def may_raise(op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the contents of the operands could make `op` raise. Its error must then come at once."""
    named = bind_arguments(op, tuple(args), kwargs)
    if info_of(op).checks_values or divides_integers(op, named):
        return True
    if {"source", "dim", "index"} <= named.keys() and args[0].ndim:
        # The meta kernels of `index_add` and its kin accept a source of any shape.
        wanted = list(args[0].shape)
        wanted[named["dim"]] = named["index"].numel()
        if list(named["source"].shape) != wanted:
            return True
    indices = [leaf for leaf in tree_leaves([named.get("index"), named.get("indices")]) if isinstance(leaf, Tensor)]
    ranges = index_ranges(op, named)
    return len(ranges) < len(indices) or not all(map(_is_known_to_hold, ranges))


def _is_known_to_hold(wanted: IndexRange) -> bool:
    """On a GPU a bad index is a device assertion, which comes later in eager too."""
    indices = wanted.indices
    return type(indices) is Tensor and (not indices.is_cpu or are_within(indices, wanted.start, wanted.stop))
