"""The reserve: a spare backward for when the planned one does not apply.

It is the unrewritten backward, which first recomputes its activations from what the plan saved. Forward keeps a few
more values so that this is possible.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from lowtide.graph.intrinsics import RandomState, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.recompute.exposure import Exposure, copy_of
from lowtide.passes.recompute.repeat import can_be_replayed, replayed, with_states

aten = torch.ops.aten


@dataclass(frozen=True)
class Reserve:
    """What a plan needs in order to fall back on the unrewritten backward.

    `forward` is the plan's forward, plus the ops that make the extra saved values, `kept`. `stand_ins` are the ops that
    recompute the original forward. `copies` maps inputs that the caller may change to their copies. `nbytes` is the
    memory that only the reserve holds.
    """

    forward: Sequence[Op]
    kept: Sequence[Value]
    stand_ins: Sequence[Op]
    copies: Mapping[Value, Value]
    nbytes: int

    def backward(self, saved: Sequence[Value], specialised: Graph) -> Graph:
        """The unrewritten backward of `specialised`. Its inputs are `saved`, and then the tangents."""
        cut, known = cut_of(specialised), set(saved)
        assert cut
        later = specialised.ops[specialised.position[cut] + 1 :]
        needed = [op.reading(self.copies) for op in later if not (op.values and known.issuperset(op.values))]
        graph = without_dead_code(specialised.but(inputs=(*saved, *cut.values), ops=[*self.stand_ins, *needed]))
        return ordered(graph, [op for op in needed if op in graph.position])


def reserve_for(original: Graph, forward: Sequence[Op], saved: Sequence[Value], room: int) -> Reserve:
    """`forward` and `saved` are the plan's. Inputs that the caller may change are copied while `room` bytes last."""
    again, sources = _recipe(original, saved)
    old = {
        value: copy_of(value, original) for value in sources if value in original.inputs and value in original.written
    }
    forward, states = _with_states(original, forward, again)
    made = [op.result for op in (*old.values(), *states.values()) if op.result not in saved]
    results = [value for value in sources if value in original.producer]
    nbytes = sum(map(original.nbytes, (*made, *results)))
    copies = _copies(original, forward, saved, again, room - nbytes)
    added = [copy for copy in copies.values() if copy.result not in saved]
    kept = [*(x for x in sources if x not in old and x not in copies), *made, *(copy.result for copy in added)]
    renamed = {value: copy.result for value, copy in copies.items()}
    read = renamed | {value: copy.result for value, copy in old.items()}
    stand_ins = [replayed(op, states[op]) if op in states else op for op in original.ops if op in again]
    # An op with several results may have had only some of them saved.
    known = {*saved, *kept}
    stand_ins = [op.reading(read).but(results=tuple(_unless(x, known) for x in op.results)) for op in stand_ins]
    return Reserve([*old.values(), *forward, *added], kept, stand_ins, renamed, nbytes)


def _recipe(original: Graph, saved: Collection[Value]) -> tuple[set[Op], list[Value]]:
    """The forward ops that the reserve may have to repeat, and the values that they need but the plan does not save."""
    cut = cut_of(original)
    assert cut
    boundary = original.position[cut]
    pending = [*(value for op in original.ops[boundary + 1 :] for value in op.operands), *original.returned]
    known, again, sources = set(saved), set(), []
    while pending:
        value = pending.pop()
        op = original.producer.get(value)
        if value in known or (op and original.position[op] >= boundary):
            continue
        known.add(value)
        if op and not op.writes and (not op.is_ordered or can_be_replayed(op)):
            again.add(op)
            pending += op.operands
        else:
            sources.append(value)
    return again, sources


def _with_states(original: Graph, forward: Sequence[Op], again: set[Op]) -> tuple[list[Op], dict[Op, Op]]:
    """Make the plan's forward save the generator's state before each draw in `again`.

    A plan's draws are other `Op` objects than the original's, but come in the same order, so they are paired by
    position.
    """
    effects = [op for op in forward if op.is_ordered and not isinstance(op.target, RandomState)]
    pairs = zip((op for op in original.ops if op.is_ordered), effects, strict=False)
    planned = {op: twin for op, twin in pairs if op in again}
    forward, states = with_states(forward, set(planned.values()))
    return forward, {op: states[twin] for op, twin in planned.items()}


def _copies(
    original: Graph, forward: Sequence[Op], saved: Collection[Value], again: set[Op], room: int
) -> dict[Value, Op]:
    """Copy the inputs that repeated ops read and the caller may change, the smallest first, while `room` lasts.

    A copy that the plan already saves is used as it is, and costs no room.
    """
    exposure, read = Exposure(original), {value for op in again for value in op.operands}
    inputs = [value for value in original.inputs if value in read and exposure.needs_copy(value, to_repeat=True)]
    planned = {op.args[0]: op for op in forward if op.target is aten.clone.default and op.interpreted}
    copies = {}
    for value in sorted((value for value in inputs if value.is_dense(original.sizes)), key=original.nbytes):
        if value in planned and planned[value].result in saved and planned[value].result not in original.producer:
            copies[value] = planned[value]
        elif (room := room - original.nbytes(value)) >= 0:
            copies[value] = copy_of(value, original)
    return copies


def _unless(value: Value | None, known: Collection[Value]) -> Value | None:
    return value.like() if value is not None and value in known else value
