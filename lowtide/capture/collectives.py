"""Joins each collective with the wait for it, into one ordered op."""

from __future__ import annotations

import torch
from torch import fx

from lowtide.compat.collectives import is_collective, is_wait
from lowtide.graph.intrinsics import Collective
from lowtide.graph.ir import Graph, Op, call


def with_collectives_whole(graph: Graph, nodes: dict[Op, fx.Node]) -> Graph:
    """A wait returns its operand without its schema saying so, which would let a pass reuse memory that is in use.

    `nodes` is told where the new ops come from.
    """
    replacements = {op: [_whole(graph, op)] for op in graph.ops if is_collective(op.target) and not op.writes}
    nodes |= {new: nodes[op] for op, (new,) in replacements.items()}
    return graph.replacing(replacements) if replacements else graph


def _whole(graph: Graph, op: Op) -> Op:
    maker = graph.producer.get(graph.base(op.args[0])) if is_wait(op.target) else None
    if maker and is_collective(maker.target) and not maker.writes:
        return call(torch.ops.aten.alias.default, op.args[0], result=op.result)
    return op.but(target=Collective(op.target))
