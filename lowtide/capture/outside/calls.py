"""The record: ATen calls that have not run. Each refers only to earlier ones, so unused ones are freed at once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor

from lowtide.capture.origins import Line
from lowtide.compat.dispatch import OpOverload, tree_leaves, tree_map

_numbers = count()


@dataclass(eq=False)
class Call:
    """`op(*args, **kwargs)`, with a `Ref` for each tensor. Without an op it stands for `copy`, an operand as it was.

    `results` are meta tensors; a write has none. `after` are the latest writes to the memory that the call reads.
    """

    op: OpOverload | None
    results: Sequence[Tensor]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    after: Sequence[Call] = ()
    line: Line | None = None
    is_wide: bool = False
    is_differentiable: bool = False
    copy: Tensor | None = None
    number: int = field(default_factory=_numbers.__next__)

    def __post_init__(self) -> None:
        self.operands: list[Ref] = [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Ref)]

    @property
    def is_write(self) -> bool:
        return not self.results

    @property
    def is_reduction(self) -> bool:
        """Whether it makes small results from a wide operand."""
        return not self.is_wide and any(operand.call.is_wide for operand in self.operands)


class Watch:
    """Says whether somebody may see or change one tensor's gradient. It keeps nothing alive."""

    def __init__(self) -> None:
        self.is_asked_for = False
        self.tensor: Callable[[], Tensor | None] = lambda: None

    def on(self, tensor: Tensor) -> Watch:
        self.tensor = weakref.ref(tensor)
        return self

    @property
    def is_on(self) -> bool:
        tensor = self.tensor()
        return self.is_asked_for or (tensor is not None and tensor.retains_grad)


@dataclass(frozen=True, eq=False)
class Ref:
    """One result of a call."""

    call: Call
    index: int = 0
    requires_grad: bool = False
    watch: Watch = field(default_factory=Watch)

    @property
    def like(self) -> Tensor:
        return self.call.results[self.index]


def needed_by(wanted: Iterable[Call], is_known: Callable[[Call], bool] = lambda _: False) -> list[Call]:
    """`wanted` and the calls that they depend on, in the order in which they were made. It stops at known ones."""
    found = set(pending := list(wanted))
    while pending:
        if not is_known(call := pending.pop()):
            fresh = {*call.after, *(operand.call for operand in call.operands)} - found
            found |= fresh
            pending += fresh
    return sorted(found, key=lambda call: call.number)


def differentiated_for(wanted: Iterable[Call]) -> list[Call]:
    """The calls that the gradients of `wanted` may go through."""
    return [call for call in needed_by(wanted, lambda call: not call.is_differentiable) if call.is_differentiable]


def replay(calls: Sequence[Call], wanted: Sequence[Ref], known: Mapping[Call, Sequence[Tensor]]) -> list[Tensor]:
    """Run `calls` one by one, as eager would have. `known` has the results of those that need not run."""
    last_reader = {operand.call: call for call in calls if call not in known for operand in call.operands}
    kept, made = {ref.call for ref in wanted}, dict(known)
    for call in (call for call in calls if call not in known):
        if call.op is None:
            made[call] = tree_leaves(call.copy)
            continue
        args, kwargs = tree_map(lambda x: made[x.call][x.index] if isinstance(x, Ref) else x, (call.args, call.kwargs))
        made[call] = list(map(_laid_out, tree_leaves(call.op(*args, **kwargs)), call.results))
        del args, kwargs
        for spent in {operand.call for operand in call.operands if last_reader[operand.call] is call} - kept:
            del made[spent]
    return [made[ref.call][ref.index] for ref in wanted]


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """Later views were made for the strides of the meta kernel, which a device's kernel need not follow."""
    strides = zip(like.shape, tensor.stride(), like.stride(), strict=True)
    if all(size == 1 or actual == expected for size, actual, expected in strides) or like.storage_offset():
        return tensor
    is_whole = like.nbytes == like.untyped_storage().nbytes()
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor) if is_whole else tensor
