"""The calls that wait, and the tensors that stand for their results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lowtide.capture.stretches.calls import Call, Results
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.schemas import traits_of
from lowtide.compat.unfilled import (
    Layout,
    count_tensors_on,
    identity_of,
    is_any_unused,
    layout_of,
    move_to,
    on_storage,
    unfilled,
    view_of,
)
from lowtide.origins import Line


class Statement(NamedTuple):
    """An operand is the index of a tensor, or of a number if it is negative."""

    text: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    unpacks: bool
    line: Line | None


class Program(NamedTuple):
    """What a stretch does, without the data. `work` counts its calls that go over more than one element."""

    inputs: tuple[tuple[int, Layout], ...]
    statements: tuple[Statement, ...]
    outputs: tuple[int, ...]
    work: int


Runner = Callable[[Program, list[Tensor], list[float]], Sequence[Tensor]]


@dataclass
class _Memory:
    """A storage, and the first tensor that was seen on it. Only a result's has `tensors`."""

    storage: UntypedStorage
    index: int
    layout: Layout
    tensors: list[weakref.ref[Tensor]] = field(default_factory=list)


class Stretch:
    """A tensor is known by its place in memory, so `.data`, `detach` and `p.data = new` need no rule.

    It holds storages and no tensors. Their counts then tell which the user's code has let go of.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._inputs: dict[int, _Memory] = {}
        self._results: dict[int, _Memory] = {}
        self._wide_inputs: list[int] = []
        self._indices: dict[tuple[int, Layout], int] = {}
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._work = 0

    def holds_freed_memory(self) -> bool:
        return is_any_unused(self._wide_inputs)

    def touches(self, call: Call) -> bool:
        return any(self._memory(identity) for identity, _ in _places(call))

    def accepts(self, call: Call) -> bool:
        """No two inputs may share memory, since the graph would not know that they do."""
        new: dict[int, Layout] = {}
        for identity, layout in _places(call):
            is_unknown = (identity, layout) not in self._indices
            if is_unknown and (self._memory(identity) or new.setdefault(identity, layout) != layout):
                return False
        return True

    def add(self, call: Call, results: Results, line: Line | None) -> Any:
        """Returns what the call would."""
        operands = [
            self._tensor(each) if isinstance(each, Tensor) else self._number(each, (line, call.op, position))
            for position, each in enumerate(call.operands)
        ]
        tensors, indices = [], []
        for same, is_a_view, layout in results.each:
            if same is not None:
                tensors.append(call.tensors[same])
            else:
                tensors.append(view_of(call.tensors[0], layout) if is_a_view else unfilled(layout))
            indices.append(self._result(tensors[-1]))
        unpacks = bool(results.container and tensors)
        self.statements.append(Statement(call.text, tuple(operands), tuple(indices), unpacks, line))
        if not traits_of(call.op).is_view and any(each.numel() > 1 for each in call.tensors):
            self._work += 1
        if results.container is None:
            return tensors[0]
        return results.container(tensors) if tensors else None

    def run(self, runner: Runner, weights: Sequence[Tensor]) -> None:
        """Give their memory to the results that are still in use. `weights` may have been assigned one as `.data`."""
        kept = [memory for identity, memory in self._results.items() if count_tensors_on(identity)]
        inputs = tuple((memory.index, memory.layout._replace(offset=0)) for memory in self._inputs.values())
        program = Program(inputs, tuple(self.statements), tuple(memory.index for memory in kept), self._work)
        tensors = [on_storage(memory.storage, memory.layout) for memory in self._inputs.values()]
        try:
            results = runner(program, tensors, [key[-1] for key in self._numbers])
        except BaseException:
            for memory in kept:  # a read of an unfilled tensor would end the process
                _fill(memory, _nan_like(memory.layout), weights)
            raise
        for memory, result in zip(kept, results, strict=True):
            _fill(memory, result, weights)

    def _memory(self, identity: int) -> _Memory | None:
        return self._inputs.get(identity) or self._results.get(identity)

    def _tensor(self, tensor: Tensor) -> int:
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        if (place := (identity_of(storage), layout)) not in self._indices:
            self._indices[place] = len(self._indices)
            self._inputs[place[0]] = _Memory(storage, self._indices[place], layout)
            if tensor.numel() > 1:
                self._wide_inputs.append(place[0])
        return self._indices[place]

    def _result(self, tensor: Tensor) -> int:
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        index = self._indices.setdefault((identity := identity_of(storage), layout), len(self._indices))
        if identity not in self._inputs:
            self._results.setdefault(identity, _Memory(storage, index, layout)).tensors.append(weakref.ref(tensor))
        return index

    def _number(self, number: float, place: tuple[Any, ...]) -> int:
        """A line in a loop over the weights passes its number once."""
        return ~self._numbers.setdefault((*place, number), len(self._numbers))


def _places(call: Call) -> list[tuple[int, Layout]]:
    return list(zip([identity_of(each.untyped_storage()) for each in call.tensors], call.layouts or (), strict=True))


def _nan_like(layout: Layout) -> Tensor:
    return torch.full((), torch.nan, device=layout.device).to(layout.dtype).expand(layout.shape)


def _fill(memory: _Memory, result: Tensor, weights: Sequence[Tensor]) -> None:
    layout, identity = memory.layout, identity_of(memory.storage)
    if layout_of(result) != layout:
        result = result.new_empty_strided(layout.shape, layout.stride, dtype=layout.dtype).copy_(result)
    storage = result.untyped_storage()
    known = {id(each): each for each in (reference() for reference in memory.tensors) if each is not None}
    holders = [each for each in known.values() if storage_of(each) == identity]
    if len(holders) < count_tensors_on(identity):
        holders += [each for each in weights if storage_of(each) == identity and id(each) not in known]
    if len(holders) < count_tensors_on(identity):  # one that no op returned, such as `nn.Parameter(result)`
        memory.storage.resize_(storage.nbytes())
        memory.storage.copy_(storage)
    else:
        for tensor in holders:
            move_to(tensor, storage)
