"""Keeps results that had separate memory in eager separate, even if Inductor's passes merge or fold them.

Otherwise two `.grad`s in one buffer would be clipped twice, and an output in a weight's buffer would change with the
weight.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, fx

from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.symbolic import expression_of
from lowtide.graph.intrinsics import Constant
from lowtide.graph.ir import Graph, Op, Value, call, leaves
from lowtide.graph.sizes import dense_strides

aten = torch.ops.aten


@dataclass(frozen=True)
class Memory:
    """Where a result lay as it was traced. Results with equal `storage` shared it."""

    storage: int
    is_expanded: bool


# For each result, its memory. None if the graph did not allocate it.
Sharing = list[Memory | None]


def sharing_of(module: fx.GraphModule) -> Sharing:
    def example(node: object) -> Tensor | None:
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        return value if isinstance(value, Tensor) and value.layout is torch.strided else None

    given = [example(node) for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
    foreign = {storage_of(tensor) for tensor in given if tensor is not None}
    return [
        None if tensor is None or storage_of(tensor) in foreign else Memory(storage_of(tensor), _is_expanded(tensor))
        for tensor in map(example, leaves(module.graph.output_node().args[0]))
    ]


def with_sharing(graph: Graph, sharing: Sharing) -> Graph:
    """Copy each result that now shares memory that it did not share when it was traced."""
    owners: dict[Value, int] = {}
    copies: dict[tuple[int, Value], Op] = {}
    outputs = []
    for value, memory in zip(graph.outputs, sharing, strict=True):
        if memory and isinstance(value, Value) and not _is_own(graph, value, memory, owners):
            value = copies.setdefault((memory.storage, value), _copy(value)).result
        outputs.append(value)
    return graph.but(ops=[*graph.ops, *copies.values()], outputs=outputs)


def _is_own(graph: Graph, value: Value, memory: Memory, owners: dict[Value, int]) -> bool:
    maker = graph.producer.get(root := graph.root(value))
    if maker is None or isinstance(maker.target, Constant) or (0 in value.stride and not memory.is_expanded):
        return False
    return owners.setdefault(root, memory.storage) == memory.storage


def _is_expanded(tensor: Tensor) -> bool:
    return 0 in map(expression_of, tensor.stride())


def _copy(value: Value) -> Op:
    """An op that copies `value`. It is marked for the driver to run, because Inductor would optimise it away."""
    stride = value.stride if 0 not in value.stride else dense_strides(value.shape)
    return call(aten.clone.default, value, result=value.like(name=f"own_{value}", stride=stride)).but(interpreted=True)
