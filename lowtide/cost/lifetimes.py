"""How long a tensor holds its memory."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.graph.ir import Value


@dataclass(frozen=True, slots=True)
class Lifetime:
    """`value` holds `nbytes` from the kernel at `first` to the one at `last`, both included."""

    value: Value
    nbytes: int
    first: int
    last: int
