"""The planner's input: rows of `(lower, upper, size)`, validated once."""

import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple, SupportsIndex


class Buffer(NamedTuple):
    """`size` bytes, live over `[lower, upper)`."""

    lower: int
    upper: int
    size: int


def read_buffers(rows: Iterable[Iterable[SupportsIndex]]) -> list[Buffer]:
    try:
        numbered = enumerate(rows)
    except TypeError:
        raise TypeError(f"buffers must be an iterable of (lower, upper, size), got {rows!r}") from None
    return [_read_buffer(index, row) for index, row in numbered]


def _read_buffer(index: int, row: Iterable[SupportsIndex]) -> Buffer:
    malformed = "buffer {} must be three integers (lower, upper, size), got {!r}"
    if isinstance(row, (Mapping, set, frozenset, bytes)):  # These can unpack to integers that mean something else.
        raise ValueError(malformed.format(index, row))
    try:
        lower, upper, size = map(operator.index, row)
    except (TypeError, ValueError):
        raise ValueError(malformed.format(index, row)) from None
    if upper <= lower:
        raise ValueError(
            f"buffer {index} has an empty lifetime [{lower}, {upper}): upper is exclusive and must exceed lower"
        )
    if size < 0:
        raise ValueError(f"buffer {index} has a negative size, {size}: sizes must be 0 or more")
    return Buffer(lower, upper, size)


def largest_live_sum(buffers: Iterable[Buffer]) -> int:
    """The most bytes live at one time, which no plan can go below."""
    changes = sorted(change for lower, upper, size in buffers for change in ((lower, size), (upper, -size)))
    live = largest = 0
    for _, change in changes:
        live += change
        largest = max(largest, live)
    return largest
