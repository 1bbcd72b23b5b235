"""The ops through which values enter and leave a folded body. No pass can see through one."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.compat.schemas import Traits
from lowtide.graph.ir import Intrinsic, Stack


@dataclass(frozen=True, eq=False)
class Port(Intrinsic):
    stack: Stack


@dataclass(frozen=True, eq=False)
class Enter(Port):
    """Opens a stretch of the body, such as its forward, that the layers run one after another.

    The first layer to run gets the operands as results. Each later one gets what the layer before it gave to `Leave`.
    """

    descending: bool
    traits = Traits(ordered=True)


class Leave(Port):
    """Closes that stretch. Its results are what the last layer to run gives it."""

    traits = Traits(ordered=True)


class Pick(Port):
    """Takes one operand for each layer, and gives the body its own."""


class Collect(Port):
    """Takes a value of the body, and has that value of each layer as a result, or None where nothing reads it."""
