"""What lowtide says about a graph: the rewrites that it made, and those that it refused."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path


@dataclass(frozen=True)
class Rewrite:
    """`saved` is how far the predicted peak fell, in bytes, given the rewrites before it."""

    rule: str
    detail: str
    source: str = ""
    saved: int = 0


class Edit(str):
    """A hint that asks for a change to the line that its refusal names."""


@dataclass(frozen=True)
class Refusal:
    """Why `rule` left something as it was. `source` is a file and line, in the user's code or in a library."""

    rule: str
    reason: str
    source: str = ""
    hint: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.hint, Edit):
            object.__setattr__(self, "hint", "" if _is_installed(self.source.rpartition(":")[0]) else str(self.hint))


@lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    folders = [folder for folder in map(Path, sys.path) if folder.name in ("site-packages", "dist-packages")]
    return any((path := folder / file).is_relative_to(folder) and path.is_file() for folder in folders)


# Not per thread: on a GPU, the autograd engine calls back from its own.
_collecting: list[list[Refusal | Rewrite]] = []
# What was noted while nobody collected, for the report on the next step of training.
_recent: deque[Refusal | Rewrite] = deque(maxlen=256)


@contextmanager
def collecting(remarks: list[Refusal | Rewrite]) -> Iterator[None]:
    _collecting.append(remarks)
    try:
        yield
    finally:
        _collecting.pop()


def is_collecting() -> bool:
    return bool(_collecting)


def note_refusal(refusal: Refusal) -> None:
    """Call this on every run, not only while compiling: `explain` may come later."""
    (_collecting[-1] if _collecting else _recent).append(refusal)


def note_rewrite(rewrite: Rewrite) -> None:
    """Record a rewrite that happens at run time, outside any plan."""
    (_collecting[-1] if _collecting else _recent).append(rewrite)


def take_recent() -> list[Refusal | Rewrite]:
    taken = list(_recent)
    _recent.clear()
    return taken
