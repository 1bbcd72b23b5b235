"""Which of a graph's inputs and outputs eager's backward reads. Only the joint graph as it was traced shows that."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lowtide.compat.aot import Returns
from lowtide.compat.provenance import checkpoint_of
from lowtide.compat.schemas import traits_of
from lowtide.graph.intrinsics import EagerReads
from lowtide.origins import origin_of


def eager_reads(module: fx.GraphModule, returns: Returns) -> EagerReads:
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    count = len(placeholders) - len(returns.with_tangent)
    inputs, tangents = placeholders[:count], placeholders[count:]
    saved: dict[fx.Node, frozenset[int]] = defaultdict(frozenset)
    for node, served in _tangents_served(module.graph, tangents).items():
        for operand in node.all_input_nodes if _reads_contents(node) else ():
            saved[_base(operand)] |= served
    checkpointed = [node for node in module.graph.nodes if _is_checkpointed(node) and _reads_contents(node)]
    broadcasts = [node for node, served in saved.items() if served and _copies_a_broadcast(node)]
    indirect = {_base(operand) for node in (*checkpointed, *broadcasts) for operand in node.all_input_nodes}

    def by_position(nodes: Sequence[Any]) -> dict[int, frozenset[int]]:
        bases = {position: _base(node) for position, node in enumerate(nodes) if isinstance(node, fx.Node)}
        return {position: saved[base] for position, base in bases.items() if saved.get(base)}

    outputs: Any = module.graph.output_node().args[0]
    positions = frozenset(position for position, node in enumerate(inputs) if node in indirect)
    return EagerReads(by_position(inputs), by_position(outputs[: returns.count]), positions)


def _tangents_served(graph: fx.Graph, tangents: Sequence[fx.Node]) -> dict[fx.Node, frozenset[int]]:
    """For each node of backward, the tangents that make it run: those that it reads, or else those of its readers."""
    served = {tangent: frozenset([position]) for position, tangent in enumerate(tangents)}
    backward = [node for node in graph.nodes if node.op == "call_function" and origin_of(node).backward]
    for node in backward:
        operands = node.all_input_nodes
        served[node] = frozenset().union(*(served.get(operand, ()) for operand in operands))
    for node in reversed(backward):
        served[node] = served[node] or frozenset().union(*(served.get(user, ()) for user in node.users))
    return served


def _is_checkpointed(node: fx.Node) -> bool:
    return checkpoint_of(node) is not None and not origin_of(node).backward


def _copies_a_broadcast(node: Any) -> bool:
    """Whether `node` copies a broadcast tensor, as `matmul` does with a weight. The folds read the weight instead."""
    if node.target is not torch.ops.aten.clone.default:
        return False
    return any(type(stride) is int and stride == 0 for stride in node.args[0].meta["val"].stride())


def _reads_contents(node: fx.Node) -> bool:
    return not _is_view(node) and not isinstance(node.meta.get("val"), (torch.SymInt, int))


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    traits = traits_of(node.target)
    return traits.is_view


def _base(node: Any) -> fx.Node:
    while _is_view(node):
        node = node.args[0]
    return node
