"""Until the clipping norm is known, keep a gradient's two small factors instead of the gradient itself."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lowtide.graph.intrinsics import CUT, fence
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, PRODUCTS, PRODUCTS_WITH_BIAS, is_plain_add, is_pointwise, is_reduction
from lowtide.graph.order import ordered
from lowtide.graph.simplify import escaping
from lowtide.proposals import Candidate, Context, Proposal, summary

aten = torch.ops.aten

_REARRANGEMENTS = {aten.clone.default, aten.copy.default, *CASTS}


@dataclass(frozen=True, eq=False)
class Waiting:
    """A tensor that waits for a global norm: it is reduced to a number, and read again once the norm is known."""

    value: Value
    summary: tuple[Op, ...]  # the ops that reduce it
    readers: tuple[Op, ...]  # the ops that wait
    recipe: tuple[Op, ...]  # the ops that compute it from `factors`, if it is a product or a sum of products
    factors: tuple[Value, ...]

    def saving(self, graph: Graph) -> int:
        kept = {root for root in map(graph.root, self.factors) if root in graph.producer}
        return graph.nbytes(self.value) - sum(map(graph.nbytes, kept)) if self.recipe else 0


def keep_factors(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    waiting = sorted(waiting_tensors(graph), key=lambda each: -graph.nbytes(each.value))
    chosen = [each for each in waiting if each.saving(graph) > 0]
    if waiting and waiting[0] not in chosen:
        gradient, recipe = waiting[0].value, waiting[0].recipe
        why = "is smaller than its factors" if recipe else "is not a sum of matrix products"
        hint = "a smaller batch has smaller factors" if recipe else ""
        context.refuse("keep_factors", f"the gradient {gradient.describe(graph.sizes)} {why}", gradient.origin, hint)
    # The second matmul takes time, so also propose rebuilding only the gradients that shrink by over half.
    best = [each for each in chosen if 2 * each.saving(graph) > graph.nbytes(each.value)]
    for group in filter(None, (chosen, best) if best != chosen else (chosen,)):
        sites = [(f"rebuilds {x.value.describe(graph.sizes)} after its norm", _last_product(x).origin) for x in group]
        yield Proposal(_rebuilding(graph, group), [summary("keep_factors", sites)])


def waiting_tensors(graph: Graph) -> list[Waiting]:
    visible = set(map(graph.root, escaping(graph)))
    found = []
    for value in graph.producer:
        users = graph.users.get(value, [])
        if len(users) < 2 or value.numel == 1 or graph.root(value) in visible or graph.root(value) in graph.written:
            continue
        summaries = {user: chain for user in users if (chain := _reduction_to_a_number(graph, user))}
        readers = tuple(user for user in users if user not in summaries)
        summary = tuple(op for chain in summaries.values() for op in chain)
        if summary and readers and all(_waits_for(graph, reader, summary) for reader in readers):
            recipe = _recipe(graph, value)
            made = {result for op in recipe for result in op.values}
            factors = tuple(dict.fromkeys(x for op in recipe for x in op.operands if x not in made))
            stable = not any(graph.root(factor) in graph.written for factor in factors)
            found.append(Waiting(value, summary, readers, recipe if stable else (), factors))
    return found


def _rebuilding(graph: Graph, chosen: list[Waiting]) -> Graph:
    """Reduce each tensor as soon as it is made, and make it again just before its first other reader."""
    replacements: dict[Op, list[Op]] = {}
    for waiting in chosen:
        renamed: dict[Value, Value] = {}
        rebuilt = [op.copied(renamed) for op in waiting.recipe]
        for reader in waiting.readers:
            *before, last = replacements.get(reader, [reader])
            replacements[reader] = [*before, *rebuilt, last.reading({waiting.value: renamed[waiting.value]})]
            rebuilt = []
    after_product = {_last_product(waiting): (*waiting.summary, fence()) for waiting in chosen}
    graph = graph.replacing(replacements)
    wish = [each for op in graph.ops for each in (op, *after_product.get(op, ()))]
    return ordered(graph.but(ops=[*graph.ops, *(ops[-1] for ops in after_product.values())]), wish)


def _last_product(waiting: Waiting) -> Op:
    return next(op for op in reversed(waiting.recipe) if op.target in PRODUCTS or op.target in PRODUCTS_WITH_BIAS)


def _reduction_to_a_number(graph: Graph, op: Op) -> list[Op]:
    """The chain of ops from `op` to a one-element result. Empty if any link has another operand or reader."""
    chain = [op]
    while len(op.values) == 1 and len(op.operands) == 1 and (op.is_view or is_pointwise(op) or is_reduction(op)):
        if op.result.numel == 1:
            return chain
        if len(users := graph.users[op.result]) != 1:
            break
        chain.append(op := users[0])
    return []


def _waits_for(graph: Graph, reader: Op, summary: tuple[Op, ...]) -> bool:
    """Whether `reader` needs a shared scalar, such as a clipping factor, that is computed from `summary`'s result.

    The search for it follows small tensors only.
    """
    limit = summary[0].operands[0].numel
    pending, seen = [x for x in reader.operands if x.numel == 1 and len(graph.users[x]) > 1], set()
    while pending:
        op = graph.producer.get(pending.pop())
        if op in summary:
            return True
        if op is not None and op not in seen and not (is_reduction(op) and op.operands[0].rank > 1):
            seen.add(op)
            pending += (x for x in op.operands if x.rank < 2 and x.numel != limit)
    return False


def _recipe(graph: Graph, value: Value) -> tuple[Op, ...]:
    """The products that `value` sums, with the views, casts and additions after them; empty if it has another term."""
    ops: list[Op] = []
    pending = [value]
    while pending:
        op = graph.producer.get(pending.pop())
        if op is None or op.unpacks:
            return ()
        if op.target in PRODUCTS_WITH_BIAS or op.is_view or op.target in _REARRANGEMENTS:
            pending.append(op.args[op.target is aten.copy.default])
        elif is_plain_add(op):
            pending += op.args
        elif op.target not in PRODUCTS:
            return ()
        ops.append(op)
    recipe = sorted(set(ops), key=graph.position.__getitem__)
    crosses = any(op.target is CUT for op in graph.ops[graph.position[recipe[0]] :])
    return () if crosses else tuple(recipe)
