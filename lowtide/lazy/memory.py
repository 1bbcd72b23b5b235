"""The memory of lazy tensors, and the two ways to fill it: by a compiled run of the head, or whole as in eager."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from lowtide.compat.subclass import on_real_tensors
from lowtide.errors import warn_once
from lowtide.lazy.calls import Call, Ref, Watch, laid_out, needed_by, replay
from lowtide.lazy.footprints import footprint_of
from lowtide.lazy.programs import Site
from lowtide.lazy.runs import values_of
from lowtide.lazy.sources import without_copies_of_weights
from lowtide.origins import users_line
from lowtide.policy import policy
from lowtide.remarks import Edit, Refusal, note_refusal
from lowtide.units import size_text

aten = torch.ops.aten

_filling = threading.RLock()
live_records: WeakValueDictionary[int, Record] = WeakValueDictionary()
# True during a call that user code makes, as opposed to one of autograd's or of our own.
in_users_call: ContextVar[bool] = ContextVar("in_users_call", default=False)


@contextmanager
def calling(*, as_the_user: bool) -> Iterator[None]:
    token = in_users_call.set(as_the_user)
    try:
        yield
    finally:
        in_users_call.reset(token)


class Record:
    """All that follows from one call of a head, whose result is `like`."""

    def __init__(self, site: Site, like: Tensor, device: torch.device) -> None:
        self.site, self.like, self.device = site, like, device
        self.calls = 0
        # Code that edits each sample in turn does so because samples differ, and then so will the batches' sizes.
        self.has_merged_edits = False
        self.runs_left: float = policy().most_head_runs
        self.memories: WeakSet[Memory] = WeakSet()
        self.shortcuts: WeakSet[Shortcut] = WeakSet()
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        live_records[id(self)] = self

    def on_its_stream(self) -> AbstractContextManager[Any]:
        """The allocator will reuse the sources' memory on the stream that made them."""
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def note_lost(self, reader: str) -> None:
        line, options = users_line(), self.site.options
        source = str(line) if line else self.site.source
        reason = f"the output {list(self.like.shape)} is computed whole for {reader}"
        hint = Edit("reduce it with ordinary ops first, or read it on fewer steps")
        note_refusal(Refusal(self.site.rule, reason, source, hint))
        if options.has_limit:
            uncounted = f"The budget does not count its {size_text(self.like.nbytes)}, nor what is made from it."
            warn_once(f"computed whole at {source}", f"{reason} ({source}). {uncounted}")


class Shortcut:
    """The way of a small result's gradient past the wide tensors. It closes once those are computed anyway."""

    def __init__(self, call: Call, records: Sequence[Record]) -> None:
        self.call: Call | None = call
        self.records = records
        for record in records:
            record.shortcuts.add(self)


class Memory:
    """What a result and its views share. Until it is filled, `base` and the writes say what it holds."""

    def __init__(self, base: Ref, records: Sequence[Record], *, is_small: bool = False) -> None:
        self.base: Ref | None = base
        # The latest write that counts as one to every row, and the later ones by the rows' places in the memory.
        self._write: Call | None = None
        self._row_writes: dict[int, Call] = {}
        self.copies = dict(base.call.copies)
        self.refs: dict[Watch, Ref] = {}  # of the tensors on it
        self.like, self.device, self.requires_grad = base.like, records[0].device, base.requires_grad
        self.is_small = is_small
        self.records: list[Record] = []
        self._storage: UntypedStorage | None = None
        self.join(records)

    def join(self, records: Sequence[Record]) -> None:
        self.records = list(dict.fromkeys([*self.records, *records]))
        for record in records:
            record.memories.add(self)

    @property
    def is_waiting(self) -> bool:
        return self._storage is None

    @property
    def copied(self) -> int:
        """The bytes of the copies that it keeps alive."""
        return sum(self.copies.values())

    def writes_before(self, ref: Ref | None) -> list[Call]:
        """The latest writes to the rows of `ref`, or to any. One sample's rows do not wait for another's writes."""
        rows = _few_rows_of(ref) if self._row_writes else None
        found = self._row_writes.values() if rows is None else map(self._row_writes.get, rows)
        return [write for write in dict.fromkeys([self._write, *found]) if write]

    def note_write(self, write: Call, target: Ref | None) -> None:
        """`write` comes after `writes_before(target)`."""
        if (rows := _few_rows_of(target)) is None:
            self._write, self._row_writes = write, {}
        else:
            self._row_writes |= dict.fromkeys(rows, write)
        self.copies |= write.copies
        self.requires_grad |= write.is_differentiable

    def read(self, ref: Ref) -> Call:
        """A call whose result is `ref`, a tensor on this memory, as it is now."""
        after = self.writes_before(ref)
        return Call(aten.alias.default, [ref.like], (ref,), {}, after, is_differentiable=ref.requires_grad)

    def fill(self, contents: Tensor) -> None:
        self._storage = laid_out(contents, self.like).untyped_storage()
        self.base, self._write, self._row_writes, self.copies, self.refs = None, None, {}, {}, {}

    def tensor(self, view: Tensor, *, is_inference: bool) -> Tensor:
        """The real tensor with the offset, shape, strides and type of `view`."""
        compute_whole([self], "code that reads its memory")
        assert self._storage is not None
        with on_real_tensors(), torch.inference_mode(is_inference):
            empty = torch.empty(0, dtype=view.dtype, device=self.device)
            return empty.set_(self._storage, view.storage_offset(), view.shape, view.stride())  # type: ignore[call-overload]


def records_of(holders: Iterable[Memory | Shortcut]) -> list[Record]:
    return list(dict.fromkeys(record for holder in holders for record in holder.records))


def _few_rows_of(ref: Ref | None) -> Iterable[int] | None:
    footprint = ref and footprint_of(ref)
    return footprint.rows if footprint and footprint.is_few else None


def compute_alone(memories: Iterable[Memory]) -> None:
    """Fill these in one run of the head. The tensors that they come from stay lazy."""
    with _filling:
        wanted = {memory: memory.read(memory.base) for memory in memories if memory.base}
    # Not under the lock: this may wait for a thread that is compiling, and that thread may read a lazy tensor.
    values = values_of(records_of(wanted), list(wanted.values())) if wanted else ()
    with _filling, on_real_tensors():
        for memory, value in zip(wanted, values, strict=True):
            if memory.is_waiting:
                memory.fill(value)


def compute_whole(memories: Iterable[Memory], reader: str) -> None:
    """Fill these, and every other tensor of their records that is still in use. From then on, all is as in eager."""
    with _filling, calling(as_the_user=False):
        if not (records := _connected(memory for memory in memories if memory.is_waiting)):
            return
        records[0].note_lost(reader)
        bases = {memory: base for record in records for memory in record.memories if (base := memory.base)}
        calls = needed_by(memory.read(base) for memory, base in bases.items())
        with on_real_tensors(), records[0].on_its_stream(), without_copies_of_weights(calls, is_last_run=True):
            for memory, contents in zip(bases, replay(calls, list(bases.values())), strict=True):
                memory.fill(contents)
        for shortcut in (shortcut for record in records for shortcut in record.shortcuts):
            shortcut.call = None
        if records[0].stream is not None:
            torch.cuda.current_stream(records[0].device).wait_stream(records[0].stream)


def _connected(memories: Iterable[Memory]) -> list[Record]:
    records = records_of(memories)
    for record in records:  # the list grows
        records += [other for other in records_of(record.memories) if other not in records]
    return records
