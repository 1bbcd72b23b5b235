"""Finds the runs of Dynamo's graph that one trace can serve."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import SymInt, fx

from lowtide.capture.layers.runs import Run, calls_of, kind_of, mark_as_one_call
from lowtide.compat.caches import is_checkpoint
from lowtide.compat.dataless import is_plain_fake
from lowtide.compat.dynamo_graphs import example_of, has_transform
from lowtide.compat.schemas import HigherOrderOperator, OpOverload


@dataclass(frozen=True, eq=False)
class Member:
    """`outputs` are the run's nodes that others read."""

    run: Run
    outputs: list[fx.Node]

    @property
    def tensors(self) -> list[fx.Node]:
        return [node for node in self.run.inputs if not isinstance(example_of(node), SymInt)]

    @property
    def sizes(self) -> list[fx.Node]:
        return [node for node in self.run.inputs if isinstance(example_of(node), SymInt)]


def equal_runs(module: fx.GraphModule) -> list[list[Member]]:
    """The largest runs that repeat. A graph that takes gradients by itself has none, since it may take them twice."""
    if has_transform(module) or module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return []
    _mark_checkpoints(module.graph)
    left, groups = list(module.graph.nodes), list[list[Member]]()
    for depth in range(max(len(calls_of(node)) for node in left)):
        alike: dict[Hashable, list[Member]] = defaultdict(list)
        for key, member in _members(module, left, depth):
            alike[key].append(member)
        groups += [members for members in alike.values() if len(members) > 1]
        taken = {node for members in groups for member in members for node in member.run.nodes}
        left = [node for node in left if node not in taken]
    return groups


def switches_among(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The calls that only set a mode, such as autocast's."""
    found: dict[fx.Node, None] = {}
    for node in nodes:
        is_python = node.op == "call_function" and not isinstance(node.target, (OpOverload, HigherOrderOperator))
        if is_python and example_of(node) is None and all(each in found for each in node.all_input_nodes):
            found[node] = None
    return list(found)


def _mark_checkpoints(graph: fx.Graph) -> None:
    """A checkpoint around a layer's call hides that call."""
    for node in graph.nodes:
        if is_checkpoint(node.target) and not calls_of(node):
            items = [user for user in node.users if user.target is operator.getitem]
            mark_as_one_call([node.all_input_nodes[0], node, *items])


def _members(module: fx.GraphModule, nodes: Sequence[fx.Node], depth: int) -> Iterator[tuple[Hashable, Member]]:
    """Runs under other modes get other keys. A whole call leaves the modes as it found them."""
    lengths = Counter(call for node in nodes for call in calls_of(node))
    between = set(switches_among([node for node in nodes if len(calls_of(node)) <= depth]))
    switches = 0
    for calls, consecutive in itertools.groupby(nodes, lambda node: calls_of(node)[depth : depth + 1]):
        inside = list(consecutive)
        switches += len(between.intersection(inside))
        if calls and len(inside) == lengths[calls[0]] and (member := _member(module, inside)):
            kinds = tuple(kind_of(example_of(node)) for node in member.run.inputs)
            lines = tuple(node.stack_trace for node in inside)
            yield (member.run.key, kinds, tuple(map(inside.index, member.outputs)), lines, switches), member


def _member(module: fx.GraphModule, nodes: list[fx.Node]) -> Member | None:
    inside, run = set(nodes), Run.of(nodes, lambda name: operator.attrgetter(name)(module))
    member = Member(run, [node for node in nodes if not inside.issuperset(node.users)])
    edge = [example_of(node) for node in (*member.tensors, *member.outputs)]
    return member if member.tensors and member.outputs and all(map(is_plain_fake, edge)) else None
