"""What lowtide says about a graph: the rewrites that it made, and those that it refused."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Rewrite:
    """`saved` is how far the predicted peak fell, in bytes, given the rewrites before it."""

    rule: str
    detail: str
    source: str = ""
    saved: int = 0


@dataclass(frozen=True)
class Refusal:
    """Why `rule` left something as it was. `source` is the user's file and line."""

    rule: str
    reason: str
    source: str = ""
    hint: str = ""


# Not per thread: on a GPU, the autograd engine calls back from its own.
_collecting: list[list[Refusal]] = []


@contextmanager
def collecting_refusals(refusals: list[Refusal]) -> Iterator[None]:
    _collecting.append(refusals)
    try:
        yield
    finally:
        _collecting.pop()


def note_refusal(refusal: Refusal) -> None:
    """Call this on every run, not only while compiling: `explain` may come later."""
    if _collecting:
        _collecting[-1].append(refusal)
