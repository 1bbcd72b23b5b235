"""Which outputs get a gradient. Backward is specialised on that, so an unused output costs nothing and gives no NaN."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from lowtide.graph.intrinsics import cut_of, eager_reads_of
from lowtide.graph.ir import Graph, Op, Value, call, substitute
from lowtide.graph.kinds import is_plain_add
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides

aten = torch.ops.aten


def likely_tangents(graph: Graph, with_tangent: tuple[int, ...]) -> frozenset[int]:
    """Guess which outputs will get a tangent, as positions in `with_tangent`.

    A scalar output is probably the loss, and the others are then by-products. With no scalar, all of them are expected.
    """
    cut = cut_of(graph)
    assert cut
    scalars = [position for position, index in enumerate(with_tangent) if cut.args[index].numel == 1]
    return frozenset(scalars or range(len(with_tangent)))


def specialised(graph: Graph, present: Collection[int]) -> Graph:
    """The graph whose backward gets only the tangents at `present`. A gradient that none of them reaches is None."""
    cut = cut_of(graph)
    assert cut
    if len(present) == len(cut.results):
        return graph
    reached = {tangent for position, tangent in enumerate(cut.values) if position in present}
    renamed: dict[Value, Any] = {}
    absent = set(cut.values) - reached
    reads = eager_reads_of(cut)
    kwargs = {"eager_reads": reads and reads.for_tangents(present)}
    ops = [
        *graph.ops[: graph.position[cut]],
        cut.but(results=tuple(x for x in cut.values if x in reached), kwargs=kwargs),
    ]
    for op in graph.ops[graph.position[cut] + 1 :]:
        op = op.reading(renamed)
        missing = [value for value in op.operands if value in absent]
        rest = [value for value in op.operands if value not in absent]
        if missing and rest and is_plain_add(op) and rest[0] in reached and rest[0].has_strides(op.result.stride):
            renamed[op.result] = rest[0]  # Not an alias of it, which autograd would mistake for a separate tensor.
        elif any(value in reached for value in op.operands):
            reached.update(op.values)
            ops += _with_zeros(op, missing) if missing else [op]
        elif missing:
            absent.update(op.values)
        else:
            ops.append(op)
    outputs = substitute(graph.outputs, renamed | dict.fromkeys(absent))
    return without_dead_code(graph.but(ops=ops, outputs=outputs))


def _with_zeros(op: Op, missing: list[Value]) -> list[Op]:
    zeros = {value: value.like(stride=dense_strides(value.shape)) for value in missing}
    made = [call(aten.full.default, list(x.shape), 0, dtype=x.dtype, device=x.device, result=x) for x in zeros.values()]
    return [*made, op.reading(zeros)]
