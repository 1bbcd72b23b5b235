"""A planned graph as a forward and a backward that run at different times."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from lowtide.graph.intrinsics import Constant, RandomState, cut_of
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import allocates
from lowtide.graph.order import ordered
from lowtide.graph.segments import views_for, written_through
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.passes.recompute.repeat import can_run_again, replayed, with_states

aten = torch.ops.aten


@dataclass(frozen=True)
class Halves:
    """Forward returns its outputs and then `saved`. Backward takes `saved` and then the tangents.

    `owned` are the saved values that only backward holds. `stand_ins` recompute the original graph's forward from
    `saved`, for a backward that gets other tangents than were planned for.
    """

    forward: Graph
    backward: Graph
    saved: tuple[Value, ...]
    owned: frozenset[Value]
    stand_ins: Sequence[Op]


def halves_of(graph: Graph, original: Graph) -> Halves:
    cut, original_cut = cut_of(graph), cut_of(original)
    assert cut
    assert original_cut
    forward, later = list(graph.ops[: graph.position[cut]]), graph.ops[graph.position[cut] + 1 :]
    made_later = {value for op in (cut, *later) if not op.is_view for value in op.values}
    read = [*(value for op in later if not op.is_view for value in op.operands), *graph.returned]
    bases = [value for value in dict.fromkeys(map(graph.base, read)) if value not in made_later]
    constants = [op for op in map(graph.producer.get, bases) if op and isinstance(op.target, Constant)]
    saved = [value for value in bases if graph.producer.get(value) not in constants]
    defined = {*bases, *cut.values, *(value for op in later for value in op.values)}
    backward = [*constants, *(x for op in later for x in (*views_for(graph, op.operands, defined), op))]
    backward += views_for(graph, graph.returned, defined)
    stand_ins: list[Op] = []
    if len(original_cut.results) > 1:
        forward, stand_ins = _prepare_for_other_tangents(forward, saved, original)
    handed_out = {
        graph.root(value) for value in escaping(graph.but(ops=graph.ops[: graph.position[cut] + 1], outputs=()))
    }
    handed_out |= written_through(graph)
    roots = [graph.root(value) for value in saved]
    owned = frozenset(
        value
        for value, root in zip(saved, roots, strict=True)
        if root in graph.producer and allocates(graph.producer[root]) and root not in handed_out
    )
    return Halves(
        without_dead_code(graph.but(ops=forward, outputs=(*cut.args, *saved))),
        without_dead_code(graph.but(inputs=(*saved, *cut.values), ops=backward)),
        tuple(saved),
        owned,
        stand_ins,
    )


def backward_for(halves: Halves, specialised: Graph) -> Graph:
    """The unrewritten backward of `specialised`, which recomputes whatever the plan did not save."""
    cut = cut_of(specialised)
    assert cut
    later = [op for op in specialised.ops[specialised.position[cut] + 1 :] if not _all_in(op.values, halves.saved)]
    graph = specialised.but(inputs=(*halves.saved, *cut.values), ops=[*halves.stand_ins, *later])
    return ordered(without_dead_code(graph), [op for op in later if op in without_dead_code(graph).position])


def _all_in(values: Sequence[Value], saved: Collection[Value]) -> bool:
    return bool(values) and all(value in saved for value in values)


def _prepare_for_other_tangents(forward: list[Op], saved: list[Value], original: Graph) -> tuple[list[Op], list[Op]]:
    """Add to `saved` what any backward could need: inputs, their old contents, and the states before draws."""
    cut = cut_of(original)
    assert cut
    boundary = original.position[cut]
    pending = [*(value for op in original.ops[boundary + 1 :] for value in op.operands), *original.returned]
    known, again, renamed, before = set(saved), set(), {}, []
    while pending:
        value = pending.pop()
        op = original.producer.get(value)
        if value in known or (op and original.position[op] >= boundary):
            continue
        known.add(value)
        if op and not op.writes and can_run_again(op):
            again.add(op)
            pending += op.operands
        elif op is None and value in original.written:
            renamed[value] = value.like(name=f"old_{value}")
            before.append(call(aten.clone.default, value, result=renamed[value]))
        else:
            saved.append(value)
    draws = [op for op in forward if op.is_ordered and not isinstance(op.target, RandomState)]
    planned = dict(zip((op for op in original.ops[:boundary] if op.is_ordered), draws, strict=True))
    forward, taken = with_states(forward, {planned[op] for op in planned if op in again})
    states = {op: taken[planned[op]] for op in planned if op in again}
    saved += [*renamed.values(), *(state.result for state in states.values() if state.result not in saved)]
    stand_ins = [replayed(op, states[op]) if op in states else op for op in original.ops if op in again]
    # An op with several results may have had only some of them saved.
    stand_ins = [op.reading(renamed).but(results=tuple(_unless(x, saved) for x in op.results)) for op in stand_ins]
    return [*before, *forward], stand_ins


def _unless(value: Value | None, saved: Collection[Value]) -> Value | None:
    return value.like() if value is not None and value in saved else value
