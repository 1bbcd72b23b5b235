"""Divides a planned graph at its cut, into a forward and a backward that run at different times."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from lowtide.graph.intrinsics import Constant, cut_of, eager_reads_of, is_shared_copy, surroundings_of
from lowtide.graph.ir import Graph, Value
from lowtide.graph.kinds import allocates
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.graph.transfers import WAIT_OUT, source_of
from lowtide.graph.views import views_for
from lowtide.passes.backward.reserve import Reserve, reserve_for
from lowtide.target.segments import written_through


@dataclass(frozen=True)
class Halves:
    """Forward returns its outputs and then `saved`. Backward takes `saved` and then the tangents."""

    forward: Graph
    backward: Graph
    saved: tuple[Value, ...]
    # The saved values that nobody else holds, so that backward may overwrite them.
    owned: frozenset[Value]
    reserve: Reserve | None
    # Positions in `saved` of the caller's tensors that only the reserve needs. Eager lets the caller change them.
    borrowed: tuple[int, ...]
    # Positions of the inputs and outputs that eager saves. A change to one is an error, even if backward needs none.
    watched_inputs: tuple[int, ...]
    watched_outputs: tuple[int, ...]
    # Positions in `saved` of the copies that calls can share, and of the inputs that they are copies of.
    shared: Mapping[int, int]
    # Positions in `saved` of the inputs that backward takes on loan.
    lent: tuple[int, ...]

    @cached_property
    def offloaded(self) -> dict[int, int]:
        """Positions in `saved` of the inputs' copies on the host, and of those inputs."""
        inputs, makers = self.forward.inputs, enumerate(map(self.forward.producer.get, self.saved))
        sources = {index: source_of(op) for index, op in makers if op and op.target is WAIT_OUT}
        return {index: inputs.index(source) for index, source in sources.items() if source in inputs}


def halves_of(graph: Graph, original: Graph, room: int, *, wants_reserve: bool) -> Halves:
    """Divide the plan's `graph`. `original` is the graph before any rewrite, and `room` is the bytes for a reserve.

    A graph with several tangents always gets a reserve. With `wants_reserve`, any other gets one if it fits in `room`.
    """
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
    planned, reserve, needs_reserve = len(saved), None, len(original_cut.results) > 1
    if needs_reserve or wants_reserve:
        reserve = reserve_for(original.but(sizes=graph.sizes), forward, saved, room)
        if needs_reserve or reserve.nbytes <= room:
            forward, saved = list(reserve.forward), [*saved, *reserve.kept]
        else:
            reserve = None
    handed_out = {
        graph.root(value) for value in escaping(graph.but(ops=graph.ops[: graph.position[cut] + 1], outputs=()))
    }
    handed_out |= written_through(graph)
    roots = [graph.root(value) for value in saved]
    shared = {index: value for index, value in enumerate(saved) if is_shared_copy(graph, value)}
    handed_out.update(shared.values())
    owned = frozenset(
        value
        for value, root in zip(saved, roots, strict=True)
        if root in graph.producer and allocates(graph.producer[root]) and root not in handed_out
    )
    reads = eager_reads_of(cut)
    guarded = {graph.inputs[position]: position for position in reads.inputs} if reads else {}
    callers = {*graph.inputs, *map(graph.root, cut.operands)}.difference(guarded)
    lent = {graph.inputs[position] for position in surroundings_of(graph).lent}
    unwatched = {*saved, *graph.written}
    return Halves(
        without_dead_code(graph.but(ops=forward, outputs=(*cut.args, *saved))),
        without_dead_code(graph.but(inputs=(*saved, *cut.values), ops=backward)),
        tuple(saved),
        owned,
        reserve,
        tuple(index for index in range(planned, len(saved)) if roots[index] in callers and saved[index].dtype),
        tuple(position for value, position in guarded.items() if value not in unwatched),
        tuple(
            position
            for position in (reads.outputs if reads else ())
            if graph.root(cut.args[position]) in graph.producer
        ),
        {index: graph.inputs.index(graph.producer[value].args[0]) for index, value in shared.items()},
        tuple(index for index in range(planned) if saved[index] in lent),
    )
