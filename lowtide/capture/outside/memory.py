"""The memory of recorded tensors. Small results wait until one is needed, and then share one run of the head."""

from __future__ import annotations

import enum
import threading
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from weakref import WeakSet

import torch
from torch import Tensor

from lowtide.capture.origins import users_line
from lowtide.capture.outside.calls import Call, Ref, Watch, needed_by, replay
from lowtide.capture.outside.programs import RULE, Site, run_compiled
from lowtide.compat.subclass import on_real_tensors
from lowtide.compat.threads import is_compiling
from lowtide.execute.late_memory import LateMemory
from lowtide.remarks import Edit, Refusal, note_refusal


class Width(enum.Enum):
    OPERAND = enum.auto()  # of the head
    WIDE = enum.auto()
    SMALL = enum.auto()


class Record:
    """The limits of what follows from one run of a head. `room` is the bytes that copies of operands may still take."""

    def __init__(self, site: Site, room: int) -> None:
        self.site, self.room = site, room
        self.calls = self.runs = 0
        self.small: WeakSet[Memory] = WeakSet()
        self.thread = threading.get_ident()
        _records.add(self)


_records: WeakSet[Record] = WeakSet()


class Memory(LateMemory):
    """What a result and its views share. Until it is filled, `base` and `last_write` say what it holds."""

    def __init__(self, base: Ref, width: Width, device: torch.device, records: Sequence[Record]) -> None:
        super().__init__(None, base.like, device, 0)
        self.base: Ref | None = base
        self.last_write: Call | None = None
        self.refs: dict[Watch, Ref] = {}  # of the tensors on it
        self.width, self.requires_grad = width, base.requires_grad
        self.records: list[Record] = []
        self.join(records)

    def join(self, records: Sequence[Record]) -> None:
        self.records = list(dict.fromkeys([*self.records, *records]))
        for record in records if self.width is Width.SMALL else ():
            record.small.add(self)

    def tensor(self, view: Tensor, *, is_inference: bool) -> Tensor:
        self.compute("code that cannot be recorded")
        return super().tensor(view, is_inference=is_inference)

    def compute(self, reader: str) -> None:
        if self.is_filled:
            return
        with self.on_its_stream():
            if self.width is Width.SMALL and not is_compiling.get():
                run_head(self.records, {})
            else:
                self._note_lost(reader)
                _fill([self], {})

    def _note_lost(self, reader: str) -> None:
        if self.width is not Width.OPERAND:
            line = users_line()
            source = str(line) if line else self.records[0].site.source
            reason = f"the output {list(self.like.shape)} is computed whole for {reader}"
            hint = Edit("reduce it with ordinary ops first, or read it on fewer steps")
            note_refusal(Refusal(RULE, reason, source, hint))


def run_head(records: Sequence[Record], tangents: Mapping[Call, Tensor]) -> Mapping[Call, Tensor | None]:
    """Fill the small results that wait in `records`. The same run gives the gradients that follow from `tangents`."""
    waiting = _unfilled(chain.from_iterable(record.small for record in records))
    reductions = [call for call in needed_by(_latest(waiting), lambda call: call.is_reduction) if call.is_reduction]
    for record in records:
        record.runs += 1
    outcome = run_compiled(records[0].site, reductions, tangents)
    _fill(waiting, outcome.values)
    return outcome.gradients


def finish_earlier_records() -> None:
    """An unread result keeps its head's operands. An evaluation that lists its losses would keep every batch's."""
    for record in [record for record in _records if record.thread == threading.get_ident()]:
        if unread := [memory for memory in _unfilled(record.small) if not memory.requires_grad]:
            unread[0].compute("the next call")


def _unfilled(memories: Iterable[Memory]) -> list[Memory]:
    bases = {memory: base for memory in memories if (base := memory.base)}
    return sorted(bases, key=lambda memory: (bases[memory].call.number, bases[memory].index))


def _latest(memories: Iterable[Memory]) -> list[Call]:
    return [call for memory in memories if memory.base for call in (memory.base.call, memory.last_write) if call]


def _fill(memories: Sequence[Memory], known: Mapping[Call, Sequence[Tensor]]) -> None:
    bases = {memory: base for memory in memories if (base := memory.base)}
    with on_real_tensors():
        contents = replay(needed_by(_latest(bases), known.__contains__), list(bases.values()), known)
        for memory, tensor in zip(bases, contents, strict=True):
            memory.fill_with(tensor)
            memory.base, memory.last_write, memory.refs = None, None, {}
