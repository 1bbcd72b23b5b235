"""Recorded calls, which have not run. Each refers only to earlier ones, so unused ones are freed at once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.origins import Line

STRICT_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_numbers = count()


@dataclass(eq=False)
class Call:
    """`op(*args, **kwargs)`, with a `Ref` for each tensor.

    `results` are meta tensors; a write has none. `after` are the latest writes to the rows that the call reads.
    """

    op: Any
    results: Sequence[Tensor]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    after: Sequence[Call] = ()
    line: Line | None = None
    is_differentiable: bool = False
    number: int = field(default_factory=_numbers.__next__, init=False)

    def __post_init__(self) -> None:
        self.operands: list[Ref] = [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Ref)]
        self.earlier: list[Call] = [*(operand.call for operand in self.operands), *self.after]
        # The copies that it keeps alive, with their bytes, by the number of their source.
        self.copies: dict[int, int] = {key: size for call in self.earlier for key, size in call.copies.items()}

    @property
    def is_write(self) -> bool:
        return not self.results

    @property
    def is_view(self) -> bool:
        return traits_of(self.op).aliases_first and not self.is_write


class Source(Call):
    """A real tensor that calls read. Nobody else may write to `value`.

    The gradient goes to `edge`. `weight()` is the parameter that `value` was copied from, if there still is one.
    """

    def __init__(self, value: Tensor, copied: int, edge: Tensor | None = None, weight: Tensor | None = None) -> None:
        super().__init__(None, [meta_like(value)], is_differentiable=edge is not None)
        self.value, self.edge = value, edge
        self.weight = (lambda: None) if weight is None else weakref.ref(weight)
        self.copies = {self.number: copied}

    @property
    def ref(self) -> Ref:
        return Ref(self, 0, self.is_differentiable)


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
    """One result of a call. `requires_grad` says whether its reader's gradient goes on into that call."""

    call: Call
    index: int = 0
    requires_grad: bool = False
    watch: Watch = field(default_factory=Watch)

    @property
    def like(self) -> Tensor:
        return self.call.results[self.index]

    @property
    def base(self) -> Ref:
        """The result that it is a view of, or itself."""
        ref = self
        while ref.call.is_view:
            ref = ref.call.operands[0]
        return ref

    @property
    def memory(self) -> tuple[Call, int]:
        """It is equal for all views of one result."""
        base = self.base
        return base.call, base.index


class Copies:
    """Makes calls again, some of them changed. Calls run in the order in which they were made, so all need a copy."""

    def __init__(self) -> None:
        self.made: dict[Call, Call] = {}

    def ref(self, ref: Ref) -> Ref:
        return replace(ref, call=self.made[ref.call])

    def add(self, call: Call, instead: Mapping[Ref, Ref] = MappingProxyType({})) -> None:
        """The operands that `instead` gives have had their writes."""
        if isinstance(call, Source):
            self.made[call] = call
            return
        read = {ref.memory for ref in call.operands if ref not in instead}
        after = [self.made[write] for write in call.after if write.operands[0].memory in read]
        operands = {ref: instead.get(ref) or self.ref(ref) for ref in call.operands}
        args, kwargs = tree_map(lambda x: operands[x] if isinstance(x, Ref) else x, (call.args, call.kwargs))
        self.made[call] = replace(call, args=args, kwargs=kwargs, after=after)


def called(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    line: Line | None,
    is_differentiable: bool,
    after: Sequence[Call] = (),
) -> Ref:
    """The only result of a new call."""
    likes, named = tree_map(lambda x: x.like if isinstance(x, Ref) else x, (args, kwargs))
    like = op(*likes, **{name: each for name, each in named.items() if name != "device"})
    return Ref(Call(op, [like], args, kwargs, after, line, is_differentiable), 0, is_differentiable)


def real(leaf: Any) -> Any:
    """The tensor that `leaf` stands for, if it refers to a source. Any other argument stays as it is."""
    return leaf.call.value if isinstance(leaf, Ref) and isinstance(leaf.call, Source) else leaf


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def needed_by(wanted: Iterable[Call], goes_on: Callable[[Call], bool] = lambda _: True) -> list[Call]:
    """`wanted` and the calls that they depend on, in the order in which they were made."""
    found = set(pending := list(wanted))
    while pending:
        if goes_on(call := pending.pop()):
            fresh = set(call.earlier) - found
            found |= fresh
            pending += fresh
    return sorted(found, key=lambda call: call.number)


def writes_to(ref: Ref, after: Iterable[Call]) -> list[Call]:
    """The writes to the memory of `ref` that a reader sees, if the latest are among `after`. They are in order."""
    found, pending, memory = set[Call](), list(after), ref.memory
    while pending:
        if (write := pending.pop()) not in found and write.operands[0].memory == memory:
            found.add(write)
            pending += write.after
    return sorted(found, key=lambda call: call.number)


def differentiated_for(wanted: Iterable[Call]) -> list[Call]:
    """The calls that the gradients of `wanted` may go through."""
    return [call for call in needed_by(wanted, lambda call: call.is_differentiable) if call.is_differentiable]


def replay(calls: Sequence[Call], wanted: Sequence[Ref]) -> list[Tensor]:
    """Run `calls` one by one, and free each result after its last use, as eager would have."""
    last_reader = {operand.call: call for call in calls for operand in call.operands}
    kept, made = {ref.call for ref in wanted}, dict[Call, Sequence[Tensor]]()
    for call in calls:
        if isinstance(call, Source):
            made[call] = [call.value]
            continue
        args, kwargs = tree_map(lambda x: made[x.call][x.index] if isinstance(x, Ref) else x, (call.args, call.kwargs))
        results = tree_leaves(call.op(*args, **kwargs))
        made[call] = results if call.is_view else list(map(laid_out, results, call.results))
        del args, kwargs, results
        for spent in {operand.call for operand in call.operands if last_reader[operand.call] is call} - kept:
            del made[spent]
    return [made[ref.call][ref.index] for ref in wanted]


def laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` at the start of a storage, with the strides that later views were made for."""
    strides = zip(like.shape, tensor.stride(), like.stride(), strict=True)
    if not tensor.storage_offset() and all(size == 1 or actual == expected for size, actual, expected in strides):
        return tensor
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)
