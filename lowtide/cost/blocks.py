"""Every allocation that running a graph makes, those inside generated code too, and who asks for it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from lowtide.compat.footprint import Event
from lowtide.cost.estimate import Estimate, Footprint, outliving
from lowtide.graph.intrinsics import Loop
from lowtide.graph.ir import Graph, Value
from lowtide.graph.out_forms import out_form
from lowtide.graph.sizes import Sizes
from lowtide.target.kernels import Kernel
from lowtide.target.segments import Segment

# A kernel's index, and the number of an event within the segment that it begins.
Time = tuple[int, float]


@dataclass(eq=False)
class Block:
    """Live from `first` to `last`, both included.

    `site` names the request that lowtide may serve. It is None if a library allocates the block, or if it escapes.
    """

    site: Hashable | None
    nbytes: int
    first: Time
    last: Time


def site_of(segment: Segment) -> Value:
    """A name for the segment that holds in both halves of its graph. Its requests are `(name, 0)`, `(name, 1)`..."""
    return next(op.result for op in segment.ops if not op.is_view)


def blocks_of(
    graph: Graph, kernels: Sequence[Kernel], estimate: Estimate, sizes: Sizes, footprint: Footprint | None
) -> list[Block]:
    """Without `footprint`, generated code is taken to allocate what `estimate` says."""
    escapes = outliving(graph)
    held: dict[Value, Block] = {}
    for lifetime in estimate.lifetimes:
        value, kernel = lifetime.value, kernels[lifetime.first]
        is_ours = bool(kernel.fused or isinstance(kernel.op.target, Loop) or out_form(kernel.op, sizes))
        site = value if is_ours and value not in escapes else None
        held[value] = Block(site, lifetime.nbytes, (lifetime.first, -1), (lifetime.last, math.inf))
    blocks = dict.fromkeys(held.values())
    for first, kernel in enumerate(kernels):
        if (entry := kernel.enters) and footprint:
            span = range(first, first + entry.kernels)
            guessed = [held[value] for at in span for value in kernels[at].creates]
            for block in guessed:
                block.site = None
            if (events := footprint(entry.segment, entry.donated, sizes)) is not None:
                blocks |= dict.fromkeys(_traced(graph, entry.segment, span, events, held, escapes))
                for block in guessed:
                    del blocks[block]
    return list(blocks)


def _traced(
    graph: Graph, segment: Segment, span: range, events: Sequence[Event], held: dict[Value, Block], escapes: set[Value]
) -> Iterator[Block]:
    """The blocks that the compiled code makes. In `held`, each output gets the one that it ends up in."""
    roots = [graph.root(value) for value in segment.inputs]
    known = {buffer: held[root] for buffer, root in enumerate(roots) if root in held}
    dying = {block for buffer, block in known.items() if block.last[0] < span.stop and roots[buffer] not in escapes}
    for each in dying:
        each.last = span.start, -1
    requests = 0
    for tick, event in enumerate(events):
        now, block = (span.start, tick), known.get(event.buffer)
        if event.output is not None:
            root = graph.root(segment.outputs[event.output])
            if block and root in held:
                block.last = max(block.last, held[root].last, (span.stop - 1, math.inf))
                block.site = None if root in escapes else block.site
                held[root] = block
        elif event.nbytes < 0:
            if block and (event.input is None or block in dying):
                block.last = max(block.last, now)
        elif event.input is None and block is None and not event.scratch:
            site = (site_of(segment), requests) if event.requested else None
            requests += event.requested
            known[event.buffer] = Block(site, event.nbytes, now, now)
            yield known[event.buffer]
