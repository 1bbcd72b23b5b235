"""Reads from Dynamo's graph what it takes to repeat a call as eager would have run it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from lowtide.compat.aot import Convention
from lowtide.compat.autograd import base_of, nearest_before, version_of
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Value
from lowtide.runtime.eager import InEager
from lowtide.runtime.recipe import Recipe


def recipe_for(in_eager: InEager, convention: Convention, graph: Graph, devices: Collection[torch.device]) -> Recipe:
    """`graph` is the joint graph, and `devices` are those on which it may draw."""
    nodes = in_eager.module.graph
    inputs = [*in_eager.lifted, *map(_example, nodes.find_nodes(op="placeholder"))]
    outputs: list[Any] = list(nodes.output_node().args[0])  # type: ignore[arg-type]
    results = convention.results(inputs, list(map(_example, outputs)))
    unchanged = {id(each) for at, each in enumerate(inputs) if at not in convention.written}
    trained: dict[int, Tensor] = {}
    firsts, twins = dict[int, int](), dict[int, int]()
    for index, result in enumerate(results):
        if isinstance(result, Tensor) and result.grad_fn and id(result) not in unchanged:
            if (first := firsts.setdefault(id(result), index)) == index:
                trained[index] = result
            else:
                twins[index] = first
    makers = {id(_example(node)): node for node in reversed(nodes.nodes)}
    own = set(convention.returns.with_tangent).intersection(convention.returns.users, trained)
    unwritten = {at: makers[id(trained[at])] for at in own if not version_of(trained[at])}
    copied = convention.written.intersection(convention.parts.owners(_differentiated_reads(graph, convention)))
    users = convention.returns.users
    views = {id(base_of(_example(node))): node for node in outputs if isinstance(_example(node), Tensor)}
    bases = {at: views[id(results[at])] for at in range(users.stop, len(results)) if results[at] is not None}
    given = dict(zip(users, outputs, strict=True)) | bases
    # Dynamo's fake tensors have eager's autograd graph, in which a `detach` or a `no_grad` ends a path.
    return Recipe(in_eager, convention, nearest_before(trained), twins, unwritten, given, copied, devices)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _differentiated_reads(graph: Graph, convention: Convention) -> list[int]:
    """The inputs that a gradient or a result with a history is computed from. A running average is not among them."""
    cut, returns = cut_of(graph), convention.graph_returns
    assert cut
    assert returns
    results = [cut.args[index] for index in returns.with_tangent if isinstance(cut.args[index], Value)]
    ops = graph.replacing({cut: []}).ancestors([*results, *graph.returned])
    read = {graph.root(value) for op in ops for value in op.operands}
    return [position for position, value in enumerate(graph.inputs) if value in read]
