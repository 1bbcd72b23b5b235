"""Inductor writes a stack as a concatenation that is then viewed. No loop could run along the merged dimension."""

from __future__ import annotations

import torch

from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import RESHAPES
from lowtide.graph.sizes import dense_strides

aten = torch.ops.aten


def with_stacks_apart(graph: Graph, kind: list[Value]) -> tuple[Graph, list[Value]]:
    """Each of `kind` that is made so gives way to the stack itself."""
    replacements: dict[Op, list[Op]] = {}
    stacks = {}
    for joined in kind:
        op = graph.producer[joined]
        if op.target is not aten.cat.default or joined in graph.written or joined in graph.returned:
            continue
        if not joined.has_strides(dense_strides(joined.shape)):
            continue
        parts, dim = op.args[0], op.named["dim"] % joined.rank
        shape = (*parts[0].shape[:dim], len(parts), *parts[0].shape[dim:])
        views = graph.users[joined]
        is_stack = all(view.target in RESHAPES and view.result.shape == shape for view in views)
        if not views or not is_stack or any(part.shape != parts[0].shape for part in parts):
            continue
        rows = [call(aten.unsqueeze.default, part, dim, result=_as_a_row(part, dim)) for part in parts]
        stacks[joined] = stack = joined.like(shape=shape, stride=dense_strides(shape))
        replacements[op] = [*rows, call(aten.cat.default, [row.result for row in rows], dim, result=stack)]
        replacements |= {view: [call(aten.alias.default, stack, result=view.result)] for view in views}
    return graph.replacing(replacements) if stacks else graph, [stacks.get(value, value) for value in kind]


def _as_a_row(part: Value, dim: int) -> Value:
    shape, stride = part.shape, part.stride
    return part.like(
        shape=(*shape[:dim], 1, *shape[dim:]), stride=(*stride[:dim], shape[dim] * stride[dim], *stride[dim:])
    )
