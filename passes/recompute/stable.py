"""Which forward ops would give the same result if they ran again in backward."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.graph.ir import Graph, Op
from lowtide.graph.recipes import can_run_again
from lowtide.passes.recompute.repeat import can_be_replayed


def stability(graph: Graph, boundary: int) -> Callable[[Op], bool]:
    """A test of whether an op would give the same result if it were repeated after `boundary`.

    It would not if something writes its operands or results meanwhile. A whole step's updates do not count, because
    they come after backward. But an op whose result is still read after the first update is not repeated.
    """
    # A loop's body adds into its accumulators all through backward, but forward never reads those.
    inputs = {graph.root(value) for op in graph.ops[:boundary] for value in op.operands}.intersection(graph.inputs)
    later = enumerate(graph.ops[boundary:], boundary)
    end = next((index for index, op in later if inputs.intersection(map(graph.root, op.writes))), len(graph.ops))
    changed = graph.written.difference(graph.inputs) | {
        graph.root(value) for op in graph.ops[:end] for value in op.writes
    }
    read_too_late = {graph.base(value) for op in graph.ops[end:] if not op.is_view for value in op.operands}

    def is_stable(op: Op) -> bool:
        touched = set(map(graph.root, (*op.operands, *op.values)))
        is_repeatable = can_run_again(op) or can_be_replayed(op)
        return is_repeatable and changed.isdisjoint(touched) and read_too_late.isdisjoint(op.values)

    return is_stable
