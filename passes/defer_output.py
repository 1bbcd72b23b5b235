"""Returning logits without keeping them: a large output beside a loss is computed only if someone reads it.

Until then the output holds what it is computed from. Whatever of that the user can write to, such as the head's
weight, is copied by an ordinary op, so the memory model counts it.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from lowtide.compat.schemas import OpOverload
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import OnDemand, cut_of
from lowtide.graph.ir import Graph, Op, Value, leaves, substitute
from lowtide.graph.kinds import CASTS, allocates
from lowtide.graph.order import ordered
from lowtide.graph.recipes import recipe_of
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.views import views_for
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.remarks import Edit


def defer_output(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, sites, copies = candidate.graph, [], dict[Value, Value]()
    # However small a share of this graph's peak an output is, it may be most of what the other rewrites leave.
    smallest = 1 if context.options.shard_size else policy().on_demand_bytes
    for base in dict.fromkeys(map(graph.base, _outputs(graph))):
        if base.numel == 1 or graph.nbytes(base) < smallest:
            continue
        if recipe := _recipe(graph, base, context):
            graph = _deferred(graph, base, recipe, copies, context)
            sites.append((f"{base.describe(graph.sizes)} is computed only if it is read", base.origin))
    if sites:
        yield Proposal(graph, [summary("defer_output", sites)])


def _outputs(graph: Graph) -> list[Value]:
    cut = cut_of(graph)
    return [leaf for leaf in leaves(cut.args if cut else graph.outputs) if isinstance(leaf, Value)]


def _recipe(graph: Graph, base: Value, context: Context) -> list[Op] | None:
    """The ops that can recompute `base` from smaller values. It must be in a list, or come beside a loss."""
    outputs = _outputs(graph)
    if base not in graph.producer or any(graph.base(x) is base and x not in context.spare_outputs for x in outputs):
        return None

    def is_left_for_later(value: Value) -> bool:
        op = graph.producer[value]
        is_wide = 2 * graph.nbytes(value.like(dtype=base.dtype)) > graph.nbytes(base)
        is_plain = isinstance(op.target, OpOverload) and allocates(op) and all(x.dtype for x in op.operands)
        return op.is_view or (is_wide and is_plain)

    recipe = recipe_of(graph, [base], is_left_for_later)
    if any(op.origin.backward for op in recipe.ops):  # a gradient, clipped or not, is always read
        return None
    losses = graph.ancestors(value for value in outputs if value.numel == 1 and value.is_floating)
    is_in_a_list = (cut := cut_of(graph)) is not None and not cut.results  # its backward is a repeat
    if not is_in_a_list and not any(op in losses for op in recipe.ops if not op.is_view):
        return None
    if sum(map(graph.nbytes, recipe.sources)) >= graph.nbytes(base):
        _explain(graph, base, recipe.sources, context)
        return None
    return recipe.ops


def _explain(graph: Graph, base: Value, kept: list[Value], context: Context) -> None:
    output, largest = base.describe(graph.sizes), max(kept, key=lambda value: (graph.nbytes(value), value.name))
    makers = sorted(filter(None, map(graph.producer.get, kept)), key=graph.position.__getitem__)
    if culprit := next((op for op in makers if op.is_ordered), None):
        reason = f"the output {output} comes from {culprit.name}, which cannot run again"
        context.refuse("defer_output", reason, culprit.origin, Edit("return only the loss"))
    elif largest not in graph.producer:
        reason = f"computing the output {output} later would hold a copy of {largest.describe(graph.sizes)}"
        context.refuse("defer_output", reason, base.origin, Edit("return only the loss"))


def _own_copy(graph: Graph, value: Value, seen_by_user: set[Value], builder: Builder) -> Value:
    """Autocast's copy of a weight is made again, so that the loss can let go of its own."""
    if graph.root(value) in seen_by_user:
        return builder.trace(torch.clone, value)
    cast = graph.producer[value]
    if cast.target in CASTS and cast.args[0] in graph.inputs and cast.args[0] not in graph.written:
        builder.ops.append(cast.but(checkpointed=False).copied({}))
        return builder.ops[-1].result
    return value


def _deferred(graph: Graph, base: Value, recipe: list[Op], copies: dict[Value, Value], context: Context) -> Graph:
    """`copies` are shared by all outputs, such as a list's, which all hold the head's weight."""
    inside = {value for op in recipe for value in op.values}
    operands = tuple(dict.fromkeys(value for op in recipe for value in op.operands if value not in inside))
    outputs, cut = _outputs(graph), cut_of(graph)
    seen_by_user = {*graph.inputs, *map(graph.root, outputs)}
    builder = context.builder(base.origin)
    own = {x: copies.get(x) or _own_copy(graph, x, seen_by_user, builder) for x in operands}
    copies |= {x: copy for x, copy in own.items() if graph.root(x) not in graph.written}
    held = tuple(own.values())
    renamed = {base: base.like()}
    body = Graph(operands, tuple(recipe), (base,), graph.sizes)
    made = [op.but(interpreted=True) for op in builder.ops]  # Inductor might drop the copies
    made.append(Op(OnDemand(body), held, {}, (renamed[base],), origin=base.origin))
    made += [op.copied(renamed) for op in views_for(graph, tuple(x for x in outputs if graph.base(x) is base), {base})]
    # Make the copies as late as possible, when the loss has freed its memory.
    roots = set(map(graph.root, operands))
    stop = next((op for op in graph.ops if op is cut or roots & set(map(graph.root, op.writes))), None)
    if stop is None:
        return without_dead_code(graph.but(ops=[*graph.ops, *made], outputs=substitute(graph.outputs, renamed)))
    graph = graph.replacing({stop: [*made, stop]})
    if cut is None:
        return without_dead_code(ordered(graph.but(outputs=substitute(graph.outputs, renamed))))
    return without_dead_code(ordered(graph.replacing({cut: [cut.reading(renamed)]})))
