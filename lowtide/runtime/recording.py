"""What compiled code tells `explain` as it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lowtide.remarks import Refusal, collecting_refusals
from lowtide.search.planner import Plan


@dataclass(frozen=True)
class Input:
    """One tensor that a graph was given. Equal `storage` means the same memory."""

    storage: int
    nbytes: int
    is_weight: bool
    is_computed: bool  # by an earlier part of the step
    requires_grad: bool = False


@dataclass
class Recording:
    runs: list[tuple[Plan, list[Input]]] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    budget: int | None = None  # the lowest byte budget of any graph
    has_data: bool = True
    # Held so that no two inputs get the same address.
    storages: list[Any] = field(default_factory=list)


# Not per thread: on a GPU, the autograd engine calls back from its own.
_open: list[Recording] = []


@contextmanager
def recording() -> Iterator[Recording]:
    _open.append(Recording())
    try:
        with collecting_refusals(_open[-1].refusals):
            yield _open[-1]
    finally:
        _open.pop()


def current_recording() -> Recording | None:
    return _open[-1] if _open else None
