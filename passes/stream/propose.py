"""The streaming pass: find independent terms, let each one's backward start early, and reorder the ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowtide.graph.intrinsics import CUT, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_plain_add
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.defer_scale import defer_scale, loss_tangent
from lowtide.passes.stream.arrange import streamed
from lowtide.passes.stream.terms import LATE, Terms, addends, is_last_addition, joins, reach
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.remarks import Edit, Rewrite


def stream(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, estimate = candidate.graph, candidate.estimate
    live = estimate.live_at(estimate.peak_index)
    coupled = None
    for ends in joins(graph)[: policy().joins_tried]:
        terms = Terms(graph, ends)
        held = dict.fromkeys(terms.members, 0)
        for lifetime in live:
            if (term := terms.of(lifetime.value)) in held:
                held[term] += lifetime.nbytes
        if len(held) < 2 or sum(held.values()) - max(held.values()) < policy().worthwhile * estimate.working:
            continue
        freed, deferred = _without_waiting(terms, ends, context)
        waiting = {freed.graph.root(x) for op in _blocked(freed) for x in op.operands if freed.of(x) in freed.members}
        if sum(map(graph.nbytes, waiting)) > policy().still_waiting * sum(held.values()):
            coupled = coupled or (None if _are_gradients(freed, ends) else freed)
            continue
        yield from _proposals(freed, ends, deferred, context)
        return
    if coupled:
        _explain(coupled, context)


def _proposals(terms: Terms, ends: Sequence[Value], deferred: bool, context: Context) -> Iterator[Proposal]:
    source = ends[0].origin.source
    rewrites = [Rewrite("stream", f"{len(terms.members)} terms run forward and backward one after another", source)]
    rewrites += [Rewrite("defer_scale", "each term's backward runs before the sum is known", source)] * deferred
    generates = context.options.executor == "inductor"
    graph = streamed(terms, eagerly=not generates)
    yield Proposal(graph, rewrites)
    accumulated = sum(map(graph.nbytes, graph.written))
    if generates and accumulated > policy().large_gradients * context.model.estimate(graph).peak:
        yield Proposal(streamed(terms, eagerly=True), rewrites)


def _without_waiting(terms: Terms, ends: Sequence[Value], context: Context) -> tuple[Terms, bool]:
    """Apply `defer_scale`, so that a term's backward need not wait for the other terms. Also says whether it applied.

    It defers the loss's tangent first, and then one more scalar that every term waits for, such as a divisor.
    """
    deferred = False
    for find in (lambda terms: loss_tangent(terms.graph), _common_scalar):
        graph = terms.graph
        if (blocked := _blocked(terms)) and (scale := find(terms)):
            graph = _with_other_terms_last(graph, scale)
            wanted = set(graph.ops) if cut_of(graph) else {*blocked, *filter(is_plain_add, graph.ops)}
            unscaled: dict[Value, Value] = {}
            if rewritten := defer_scale(graph, scale, wanted, context, unscaled):
                ends = [unscaled.get(end, end) for end in ends]
                terms, deferred = Terms(rewritten, ends), True
    return terms, deferred


def _with_other_terms_last(graph: Graph, scale: Value) -> Graph:
    """Reorder each sum so that the addends that depend on `scale` come first.

    `defer_scale` can follow a sum only up to the first addend that does not, such as a regulariser's gradient.
    """
    scaled = {scale}
    for op in graph.ops:
        if any(value in scaled for value in op.operands):
            scaled.update(op.values)
    replacements = {}
    for op in (op for op in graph.ops if is_last_addition(graph, op) and op.result in scaled):
        parts = sorted(addends(graph, op), key=lambda value: value not in scaled)
        if len(parts) > 2 and parts[-1] not in scaled:
            sums = [parts[0], *(op.result.like() for _ in parts[2:]), op.result]
            steps = zip(sums, parts[1:], sums[1:], strict=False)
            replacements[op] = [op.but(args=(left, right), results=(total,)) for left, right, total in steps]
    return without_dead_code(graph.replacing(replacements)) if replacements else graph


def _blocked(terms: Terms) -> list[Op]:
    """The waiting ops that keep their term's activations alive, not counting a last scale on a gradient."""
    graph = terms.graph
    returned = set(map(graph.base, graph.returned))
    waiting = [op for op in terms.waiting if not is_plain_add(op) and not (op.name == "mul" and op.result in returned)]
    return [op for op in waiting if any(terms.of(x) not in (None, LATE) and _is_activation(x) for x in op.operands)]


def _are_gradients(terms: Terms, ends: Sequence[Value]) -> bool:
    """Whether the terms come from gradients, as those of a global norm do. `schedule` reports that wait instead."""
    follow_backward = any(op.origin.backward for op in terms.graph.ancestors(ends[:1]))
    return follow_backward and not any(op.origin.backward for op in _blocked(terms))


def _is_activation(value: Value) -> bool:
    return not value.is_vector


def _common_scalar(terms: Terms) -> Value | None:
    graph = terms.graph
    marks = {op: 1 << terms.waiting[op] for op in _blocked(terms)}
    everyone, masks = sum(set(marks.values())), reach(graph, marks)
    for op in reversed(graph.ops):
        is_number = len(op.values) == 1 and op.result.numel == 1 and op.result.is_floating and op.target is not CUT
        if is_number and terms.term.get(op) == LATE and masks.get(op) == everyone:
            return op.result
    return None


def _explain(terms: Terms, context: Context) -> None:
    graph, blocked = terms.graph, _blocked(terms)
    upstream = graph.ancestors(blocked[0].operands)
    late = [op for op in graph.ops if op in upstream and terms.term.get(op) == LATE and op.target is not CUT]
    mixing = [op for op in late if not op.is_view and op.name not in ("cat", "stack", "add")]
    if culprit := next(iter([op for op in mixing if not op.origin.backward] or mixing), None):
        reason = f"the {len(terms.members)} terms are coupled through {culprit.name}, so no backward can start early"
        hint = Edit("score each mini-batch on its own, and add the scores")
        context.refuse("stream", reason, culprit.origin, hint)
    else:
        context.refuse("stream", f"the {len(terms.members)} terms wait for the gradient that backward is given")
