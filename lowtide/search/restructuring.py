"""Gives a program a form that the other passes can do more with. Each change is tried on the result of the last."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lowtide.graph.ir import Graph
from lowtide.graph.ops import info
from lowtide.graph.validate import validate
from lowtide.options import RULES
from lowtide.passes.restructure.pieces import join_pieces
from lowtide.passes.restructure.products import reorder_products
from lowtide.passes.restructure.rows import roll_rows
from lowtide.passes.restructure.steps import unroll_steps
from lowtide.proposals import Context, Proposal
from lowtide.remarks import Rewrite

CHANGES: dict[str, Callable[[Graph, Context], Proposal | None]] = {
    "join_pieces": join_pieces,
    "roll_rows": roll_rows,
    "unroll_steps": unroll_steps,
    "reorder_products": reorder_products,
}
RULES.extend(CHANGES)


class Restructured(NamedTuple):
    graph: Graph
    rewrites: tuple[Rewrite, ...]

    @property
    def may_lose(self) -> bool:
        """Whether the program as it was written might still lead to a better plan."""
        return any(each.rule != "join_pieces" for each in self.rewrites)


def restructured(graph: Graph, context: Context) -> Restructured | None:
    if any(info(op).reads_storage for op in graph.ops):
        return None  # `as_strided` could observe a changed layout
    changed, rewrites = graph, list[Rewrite]()
    for rule, change in CHANGES.items():
        if context.options.allows(rule) and (proposal := change(changed, context)):
            validate(proposal.graph, graph)
            before, after = (context.model.estimate(each).peak for each in (changed, proposal.graph))
            changed = proposal.graph
            rewrites += [replace(each, saved=before - after) for each in proposal.rewrites]
    return Restructured(changed, tuple(rewrites)) if rewrites else None
