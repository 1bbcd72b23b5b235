"""Applying one identity wherever it matches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lowtide.graph.ir import Graph, Op
from lowtide.graph.ops import info
from lowtide.graph.simplify import simplified
from lowtide.proposals import Candidate, Context, Pass, Proposal, summary

# When all the sites together raise the peak, up to this many are tried one by one.
_MOST_TRIED_ALONE = 16


@dataclass(frozen=True)
class Replacement:
    """`ops` define the results of the op that matched."""

    ops: list[Op]
    detail: str


Identity = Callable[[Graph, Op, Context], "Replacement | None"]


def everywhere(rule: str, identity: Identity) -> Pass:
    def propose(candidate: Candidate, context: Context) -> Iterator[Proposal]:
        graph = candidate.graph
        if any(info(op).reads_storage for op in graph.ops):
            return  # `as_strided` could observe a changed layout
        sites = {op: found for op in graph.ops if (found := identity(graph, op, context))}
        if not sites:
            return
        yield _proposal(rule, graph, sites)
        kept: dict[Op, Replacement] = {}
        peak = candidate.estimate.peak
        for op, found in list(sites.items())[:_MOST_TRIED_ALONE]:
            trial = context.model.estimate(_proposal(rule, graph, kept | {op: found}).graph)
            if trial.peak <= peak and trial.seconds <= candidate.estimate.seconds:
                kept[op], peak = found, trial.peak
            elif trial.peak > peak:
                context.refuse(rule, f"it would raise the peak: {found.detail}", op.origin)
        if 0 < len(kept) < len(sites):
            yield _proposal(rule, graph, kept)

    return propose


def _proposal(rule: str, graph: Graph, sites: dict[Op, Replacement]) -> Proposal:
    rewritten = simplified(graph.replacing({op: found.ops for op, found in sites.items()}))
    return Proposal(rewritten, [summary(rule, [(found.detail, op.origin) for op, found in sites.items()])])
