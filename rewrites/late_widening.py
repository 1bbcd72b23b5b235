"""A value that waits a long time for its reader is widened only when that needs it. The rule is `widen_late`.

Under autocast, a tied head's gradient is made in 16 bits at the start of backward, and added to at its end.
"""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy, is_widening
from lowtide.graph.layers.runs import runs_of
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.stages import register_pass


@register_pass(group="late")
def widen_late(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, smallest = candidate.graph, policy().worthwhile * candidate.estimate.working
    replacements: dict[Op, list[Op]] = {}
    sites = []
    for cast in (op for op in graph.ops if is_widening(op) and graph.nbytes(op.result) > smallest):
        views, readers = _uses(graph, cast.result)
        first = min(readers, key=graph.position.__getitem__, default=None)
        if first and first not in replacements and _can_wait(graph, cast, first):
            moved = [op for op in (cast, *views) if graph.position[op] < graph.position[first]]
            replacements |= {op: [] for op in moved} | {first: [*moved, first]}
            sites.append((f"{cast.args[0].describe(graph.sizes)} is widened only when it is read", cast.origin))
    if sites:
        yield Proposal(graph.replacing(replacements), [summary("widen_late", sites)])


def _uses(graph: Graph, value: Value) -> tuple[list[Op], list[Op]]:
    """Its views, in order, and the ops that read it or them."""
    users = list(graph.users[value])
    for op in users:
        users += [user for view in op.values for user in graph.users[view]] if op.is_view else []
    return sorted((op for op in users if op.is_view), key=graph.position.__getitem__), [
        op for op in users if not op.is_view
    ]


def _can_wait(graph: Graph, cast: Op, reader: Op) -> bool:
    """It must pass a matmul to be worth it, and must stay in its half of the graph and outside folded layers."""
    passed, source = graph.ops[graph.position[cast] + 1 : graph.position[reader]], graph.root(cast.args[0])
    is_private = source in graph.producer and source not in graph.written and not is_widening(reader)
    is_outside = runs_of(graph).stack_of.keys().isdisjoint((cast, reader))
    return is_private and is_outside and any(map(is_heavy, passed)) and not any(op.target is CUT for op in passed)
