"""What capture hands to the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy

from lowtide.compat.fsdp import Sharded
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes


class Source(NamedTuple):
    """Where a call has a symbol's value: in the argument at `position`, or in what its `method` gives for `dim`."""

    position: int
    method: str | None = None
    dim: int = 0

    def read(self, args: Sequence[Any]) -> int:
        return getattr(args[self.position], self.method)(self.dim) if self.method else args[self.position]


class Callers(NamedTuple):
    """The model around a graph: the equal layers that each `calls` it, and the bytes of all weights and gradients."""

    sharded: Sharded
    calls: int = 1
    held: int = 0


@dataclass(frozen=True)
class Joint:
    graph: Graph
    symbols: dict[sympy.Symbol, Source]

    def sizes(self, args: Sequence[Any]) -> Sizes:
        return {symbol: source.read(args) for symbol, source in self.symbols.items()}
