"""Anchors: ops that may not be a link in a chain of recomputed ops.

Along a residual stream, repeating the last layer would first repeat all the others, and hold their results. Anchors
break that chain. They sit where few bytes are live. With n activations, about sqrt(n) anchors keep both their own bytes
and the stretches between them small.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import accumulate

from lowtide.graph.intrinsics import surroundings_of
from lowtide.graph.ir import Graph, Op
from lowtide.graph.layers.ports import Leave
from lowtide.graph.layers.runs import bytes_in_all_layers, runs_of
from lowtide.passes.recompute.cut import needed_later


def anchors(graph: Graph, boundary: int) -> set[Op]:
    forward = [op for op in graph.ops[:boundary] if not op.is_view]
    made = {value: index for index, op in enumerate(forward) for value in op.values}
    last_read = {graph.base(value): index for index, op in enumerate(forward) for value in op.operands}
    spans = {value: (index, last_read[value]) for value, index in made.items() if value in last_read}
    live_changes, saved_changes = [0] * len(forward), [0] * len(forward)
    for value, (first, last) in spans.items():
        live_changes[first] += graph.nbytes(value)
        live_changes[last] -= graph.nbytes(value)
    needed = needed_later(graph, boundary)
    for value in needed:
        saved_changes[made[value]] += graph.nbytes(value)
    crossing, saved = list(accumulate(live_changes)), list(accumulate(saved_changes))
    if not any(saved):
        return set()
    # Estimate the size of one narrow point. Only ops that save a fair share of the bytes count, which leaves out the
    # scalar ops at either end.
    widths = sorted(
        width for width, nbytes in zip(crossing, saved_changes, strict=True) if nbytes * len(forward) > saved[-1]
    )
    whole = surroundings_of(graph).calls * sum(bytes_in_all_layers(graph, value) for value in needed)
    stretches = round(math.sqrt(whole / max(1, widths[len(widths) // 10])) * saved[-1] / whole) if widths else 1
    around: dict[int, list[int]] = defaultdict(list)
    for index, nbytes in enumerate(saved):
        around[round(stretches * nbytes / saved[-1])].append(index)
    places = [min(each, key=crossing.__getitem__) for number, each in around.items() if 0 < number < stretches]
    places += _as_narrow_as_a_port(forward, crossing)
    found = {forward[first] for first, last in spans.values() if any(first <= place < last for place in places)}
    return found.difference(runs_of(graph).stack_of)  # a folded body's ports already break the chain


def _as_narrow_as_a_port(forward: list[Op], crossing: list[int]) -> list[int]:
    """The layers after a folded body keep their inputs as its own do, or two would be recomputed together."""
    leaves = [index for index, op in enumerate(forward) if isinstance(op.target, Leave)]
    return [index for last in leaves[-1:] for index in range(last, len(forward)) if crossing[index] <= crossing[last]]
