"""Lets a loop write a result over an operand that is not needed afterwards, such as a gradient over a head's input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lowtide.graph.intrinsics import CUT, ROWS, Loop
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.ownership import Ownership
from lowtide.graph.sizes import dense_strides
from lowtide.proposals import Candidate, Context, Proposal, summary


def results_over_operands(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    loops = [op for op in graph.ops if isinstance(op.target, Loop) and op.target.symbol == ROWS]
    if not loops or context.options.arena:  # an arena gives each of them a slot of its own
        return
    ownership = Ownership(graph)
    changed = {op: [new] for op in loops if (new := _overwriting(graph, op, ownership))}
    if changed:
        sites = [("a loop writes a result over its operand", op.origin) for op in changed]
        yield Proposal(graph.replacing(changed), [summary("reuse", sites)])


def _overwriting(graph: Graph, op: Op, ownership: Ownership) -> Op | None:
    loop = op.target
    for at, (result, kind) in enumerate(zip(op.values, loop.results, strict=False)):
        for index, operand in enumerate(op.args):
            if (
                kind.dim is not None
                and (operand.shape, operand.dtype, loop.dims[index]) == (result.shape, result.dtype, kind.dim)
                and all(x.has_strides(dense_strides(x.shape)) for x in (operand, result))
                and op.args.count(operand) == 1
                and ownership.can_overwrite(operand, op)
                and not _is_saved(graph, operand, op)
                and _is_read_first(loop.body, loop.body.inputs[index], loop.body.inputs[len(op.args) + at])
            ):
                results = (*loop.results[:at], replace(kind, over=index), *loop.results[at + 1 :])
                return op.but(target=replace(loop, results=results))
    return None


def _is_saved(graph: Graph, value: Value, loop: Op) -> bool:
    """Whether `value` crosses the cut on its way to `loop`. It must then survive, for a second backward."""
    made = graph.position[graph.producer[graph.root(value)]]
    return any(op.target is CUT for op in graph.ops[made : graph.position[loop]])


def _is_read_first(body: Graph, operand: Value, result: Value) -> bool:
    """Whether the body has finished reading `operand` before it writes `result`.

    Generated code does not know that the two share memory, and may reorder them. So the last read must be an op that
    the driver runs.
    """
    calls = [op for op in body.ops if not op.is_view]
    reads, writes = ([at for at, op in enumerate(calls) if x in map(body.root, op.operands)] for x in (operand, result))
    last = calls[reads[-1]]
    return reads[-1] < writes[0] and bool(last.writes) and last.name != "copy_"
