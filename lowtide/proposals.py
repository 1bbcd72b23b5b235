"""What a pass is given, and what it gives back.

A pass is a function from a `Candidate` to the `Proposal`s that it can make. It only makes sure that they are right:
the search decides which of them pay.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lowtide.compat.symbolic import Scope
from lowtide.cost.estimate import Estimate, Model
from lowtide.graph.builder import Builder
from lowtide.graph.ir import NOWHERE, Graph, Origin, Value
from lowtide.options import Options
from lowtide.remarks import Refusal, Rewrite


@dataclass(frozen=True, eq=False)
class Candidate:
    graph: Graph
    estimate: Estimate
    rewrites: tuple[Rewrite, ...] = ()


@dataclass(frozen=True)
class Proposal:
    """A graph with the same results, and the rewrites that made it. The first is credited with the saving.

    `partly` gives a quicker proposal that goes only a share of the way, for a byte budget that needs no more.
    """

    graph: Graph
    rewrites: Sequence[Rewrite]
    partly: Callable[[float], Proposal] | None = None


@dataclass
class Context:
    options: Options
    model: Model
    # Forward outputs that no gradient is expected for.
    spare_outputs: frozenset[Value] = frozenset()
    refusals: list[Refusal] = field(default_factory=list)

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.model.sizes)

    def builder(self, origin: Origin = NOWHERE) -> Builder:
        return Builder(self.scope, origin)

    def with_refusals(self, refusals: list[Refusal]) -> Context:
        """The same scope, and another list."""
        twin = replace(self, refusals=refusals)
        twin.scope = self.scope
        return twin

    def refuse(self, rule: str, reason: str, origin: Origin = NOWHERE, hint: str = "") -> None:
        if (refusal := Refusal(rule, reason, origin.source, hint)) not in self.refusals:
            self.refusals.append(refusal)


Pass = Callable[[Candidate, Context], Iterable[Proposal]]


def summary(rule: str, sites: Sequence[tuple[str, Origin]]) -> Rewrite:
    """One line for a rule that fired in several places."""
    detail, origin = sites[0]
    return Rewrite(rule, detail + (f", and {len(sites) - 1} more" if len(sites) > 1 else ""), origin.source)
