"""Applying one identity wherever it matches, and `register_rewrite`, which makes a stage of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

from lowtide.graph.ir import Graph, Op
from lowtide.graph.ops import info
from lowtide.graph.simplify import simplified
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Pass, Proposal, summary
from lowtide.stages import F, Stage, add_stage, rule_of


@dataclass(frozen=True)
class Replacement:
    """`ops` define the results of the op that matched."""

    ops: list[Op]
    detail: str


Identity = Callable[[Graph, Op, Context], "Replacement | None"]


@overload
def register_rewrite(identity: F, /, *, name: str | None = ..., before: str | None = ...) -> F: ...
@overload
def register_rewrite(*, name: str | None = ..., before: str | None = ...) -> Callable[[F], F]: ...
def register_rewrite(identity: Any = None, /, *, name: str | None = None, before: str | None = None) -> Any:
    """A decorator that adds `identity(graph, op, context)`, which gives a `Replacement` or None, to every later search.

    It is an early stage, and `name` and `before` are as for `register_pass`. docs/extending.md has an example.
    """
    if identity is None:
        return partial(register_rewrite, name=name, before=before)
    rule = rule_of(identity, name, "graph", "op", "context")
    add_stage(Stage(rule, everywhere(rule, identity)), identity, "early", before)
    return identity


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
        for op, found in list(sites.items())[: policy().sites_tried_alone]:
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
