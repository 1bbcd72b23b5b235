"""Returning logits without keeping them: a large output beside a loss is computed only if someone reads it."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.compat.schemas import OpOverload
from lowtide.graph.intrinsics import OnDemand, cut_of
from lowtide.graph.ir import Graph, Op, Value, leaves, substitute
from lowtide.graph.kinds import CASTS, allocates, compares_bits
from lowtide.graph.order import ordered
from lowtide.graph.segments import views_for
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.context import Candidate, Context, Proposal, summary

_SMALLEST_BYTES = 1 << 20
_SMALLEST_SHARE = 0.05


def defer_output(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, sites = candidate.graph, []
    smallest = max(_SMALLEST_BYTES, _SMALLEST_SHARE * candidate.estimate.working)
    for base in dict.fromkeys(map(graph.base, _outputs(graph))):
        if base.numel == 1 or graph.nbytes(base) < (1 if context.options.shard_size else smallest):
            continue
        if recipe := _recipe(graph, base, context):
            graph = _deferred(graph, base, recipe)
            sites.append((f"{base.describe(graph.sizes)} is computed only if it is read", base.origin))
    if sites:
        yield Proposal(graph, [summary("defer_output", sites)])


def _outputs(graph: Graph) -> list[Value]:
    cut = cut_of(graph)
    return [leaf for leaf in leaves(cut.args if cut else graph.outputs) if isinstance(leaf, Value)]


def _recipe(graph: Graph, base: Value, context: Context) -> list[Op] | None:
    """The ops that make `base` from much less memory, if it is a by-product of a loss."""
    outputs = _outputs(graph)
    if base not in graph.producer or any(graph.base(x) is base and x not in context.spare_outputs for x in outputs):
        return None
    recipe: set[Op] = set()
    kept: set[Value] = set()
    pending = [base]
    while pending:
        value = pending.pop()
        op = graph.producer.get(value)
        is_wide = 2 * graph.nbytes(value.like(dtype=base.dtype)) > graph.nbytes(base)
        if op and (op.is_view or (_is_repeatable(graph, op) and (is_wide or _casts_an_input(graph, op)))):
            pending += op.operands if op not in recipe else ()
            recipe.add(op)
        elif op:
            kept.add(value)
    if any(op.origin.backward for op in recipe):  # a gradient, clipped or not, is always read
        return None
    losses = graph.ancestors(value for value in outputs if value.numel == 1 and value.is_floating)
    if not any(op in losses for op in recipe if not op.is_view):
        return None
    if 2 * sum(map(graph.nbytes, kept)) > graph.nbytes(base):
        if culprit := next((op for value in kept if (op := graph.producer[value]).is_ordered), None):
            reason = f"the output {base.describe(graph.sizes)} comes from {culprit.name}, which cannot run again"
            context.refuse("defer_output", reason, culprit.origin, "return only the loss")
        return None
    return sorted(recipe, key=graph.position.__getitem__)


def _is_repeatable(graph: Graph, op: Op) -> bool:
    is_pure = isinstance(op.target, OpOverload) and allocates(op) and not op.is_ordered and not op.writes
    return is_pure and not compares_bits(op) and all(value.dtype for value in op.operands)


def _casts_an_input(graph: Graph, op: Op) -> bool:
    """Autocast's copy of the weight would otherwise stay alive."""
    return op.target in CASTS and graph.base(op.args[0]) not in graph.producer


def _deferred(graph: Graph, base: Value, recipe: list[Op]) -> Graph:
    inside = {value for op in recipe for value in op.values}
    operands = tuple(dict.fromkeys(value for op in recipe for value in op.operands if value not in inside))
    outputs, cut = _outputs(graph), cut_of(graph)
    seen_by_user = {*graph.inputs, *map(graph.root, outputs)}
    exposed = frozenset(index for index, value in enumerate(operands) if graph.root(value) in seen_by_user)
    renamed = {base: base.like()}
    body = Graph(operands, tuple(recipe), (base,), graph.sizes)
    made = [Op(OnDemand(body, exposed), operands, {}, (renamed[base],), origin=base.origin)]
    made += [op.copied(renamed) for op in views_for(graph, tuple(x for x in outputs if graph.base(x) is base), {base})]
    # As late as can be, since a generated kernel that so much as reads an exposed operand sets off its copy.
    roots = set(map(graph.root, operands))
    stop = next((op for op in graph.ops if op is cut or roots & set(map(graph.root, op.writes))), None)
    if stop is None:
        return without_dead_code(graph.but(ops=[*graph.ops, *made], outputs=substitute(graph.outputs, renamed)))
    graph = graph.replacing({stop: [*made, stop]})
    if cut is None:
        return without_dead_code(ordered(graph.but(outputs=substitute(graph.outputs, renamed))))
    return without_dead_code(ordered(graph.replacing({cut: [cut.reading(renamed)]})))
