"""What capture hands to the runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes


@dataclass(frozen=True)
class Joint:
    """`symbols` says how to read each symbol from the arguments of a call."""

    graph: Graph
    symbols: dict[sympy.Symbol, Callable[[Sequence[Any]], int]]

    def sizes(self, args: Sequence[Any]) -> Sizes:
        return {symbol: read(args) for symbol, read in self.symbols.items()}
