"""Which nodes of Dynamo's graph a result needs, and where the graph is a list of independent entries.

An entry is a computation that ends in small tensors, its exits, and shares no activation with another. One mini-batch
and its loss are an entry. All of this is read from the fake tensors that Dynamo left on the nodes.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from lowtide.compat.autograd import version_of
from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.symbolic import hint_of

# A tensor is small if an activation before it has this many times its bytes.
_NARROWING = 8


@dataclass(frozen=True)
class Slice:
    """`nodes` run in this order. They read the graph's inputs, and the `exits` of entries that are computed apart."""

    nodes: Sequence[Node]
    exits: Sequence[Node] = ()


class Slices:
    """`changing` are the inputs that the graph writes to."""

    def __init__(self, graph: Graph, changing: Collection[Node]) -> None:
        self._nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        inputs = graph.find_nodes(op="placeholder")
        self._modes = _modes_among(self._nodes)
        self._uses = _uses_of_changing_memory(self._nodes, inputs, changing)
        self._activations = _activations_among([*inputs, *self._nodes])
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._needs = {
            node: [*node.all_input_nodes, *self._earlier_uses(node)] for node in graph.nodes if node.op != "output"
        }
        self.derivatives: set[Node] = set()  # the calls of `autograd.grad`, and all that follows from them
        for node in self._nodes:
            if node.target is torch.autograd.grad or not self.derivatives.isdisjoint(self._needs[node]):
                self.derivatives.add(node)
        self._narrowings = self._find_narrowings()

    @property
    def whole(self) -> Slice:
        return Slice(self._nodes)

    @property
    def without_derivatives(self) -> Slice:
        return Slice([node for node in self._nodes if node not in self.derivatives])

    def for_exits(self, exits: Iterable[Node]) -> Slice:
        """It ends before any later write to them."""
        return self._in_order(self._ancestors(exits))

    def for_results(self, results: Collection[Node]) -> Slice:
        return self.for_exits([*results, *self._uses_of(results)])

    def down_to_exits(self, results: Collection[Node], watched: Collection[Node]) -> Slice:
        """The same without the entries. An entry stays if the gradient of a tensor inside it is `watched`.

        Wide results are exits too, if there are several, and no more entries meet in them.
        """
        storages = _storages(results)
        own = {node for node in self._activations - self.derivatives if _storages([node]) & storages}
        at_results = self._down_to(self._narrowings | set(filter(_has_own_memory, own)), results, watched)
        deeper = self._down_to(self._narrowings, results, watched)
        is_enough = len(self.entries(at_results.exits)) >= max(2, len(self.entries(deeper.exits)))
        return at_results if is_enough else deeper

    def _down_to(self, ends: Collection[Node], results: Collection[Node], watched: Collection[Node]) -> Slice:
        needed, written_by, seen = set(results), set(self._uses_of(results)), _made_by(watched)
        nodes, exits = [], []
        for node in reversed(self._nodes):
            if node not in needed and node not in written_by:
                continue
            may_end = node in ends and node not in written_by
            if may_end and not (seen and seen & _made_by(self._ancestors(self._needs[node]))):
                exits.append(node)
                continue
            nodes.append(node)
            needed.update(node.all_input_nodes)
            written_by.update(self._earlier_uses(node))
            if node.target is torch.autograd.grad:
                seen |= _made_by(_differentiated_by(node))
        return self._in_order(set(nodes), exits[::-1])

    def entries(self, nodes: Iterable[Node]) -> list[list[Node]]:
        """`nodes`, in groups that share no activation."""
        groups: list[tuple[list[Node], set[Node]]] = []
        for node in nodes:
            members, activations = [node], self._history(node)
            for group in [group for group in groups if not activations.isdisjoint(group[1])]:
                groups.remove(group)
                members, activations = [*group[0], *members], activations | group[1]
            groups.append((members, activations))
        return [members for members, _ in groups]

    def may_change(self, node: Node) -> bool:
        return bool(self._uses_of([node]))

    def is_cut_off(self, result: Node, cuts: Collection[Node]) -> bool:
        """Whether all of its gradient passes through `cuts`, which nothing writes to, on the way to the inputs."""
        seen, pending = set(cuts), [*self._needs[result], *self._uses_of([result])]
        while pending:
            if (node := pending.pop()) not in seen and (_is_trained(node) or _is_statement(node)):
                if not node.op.startswith("call"):
                    return False
                seen.add(node)
                pending += self._needs[node]
        return True

    def keeps_graph_of(self, results: Collection[Node]) -> bool:
        """Whether the code has differentiated an activation of these results, and asked to keep its graph."""
        calls = [node for node in self._nodes if node.target is torch.autograd.grad and _keeps_graph(node)]
        return not (self._ancestors(calls) & self._activations).isdisjoint(self._ancestors(results))

    def _earlier_uses(self, node: Node) -> list[Node]:
        uses = self._uses_of(set(node.all_input_nodes) - _running_averages(node))
        return [use for use in uses if self._positions[use] < self._positions[node]]

    def _uses_of(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes that may write to the memory of these."""
        return [use for node in nodes for tensor in _tensors(node) for use in self._uses.get(storage_of(tensor), ())]

    def _ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        return reachable(nodes, self._needs.__getitem__)

    def _history(self, node: Node) -> set[Node]:
        """It, and the activations that its gradient may pass. Entries that only update one buffer have their own."""

        def trained_sources(node: Node) -> list[Node]:
            sources = [each for each in node.all_input_nodes if each in self._activations]
            return [*sources, *(use for use in self._uses_of(sources) if use in self._needs[node])]

        return reachable([node], trained_sources)

    def _in_order(self, nodes: Collection[Node], exits: Sequence[Node] = ()) -> Slice:
        return Slice([node for node in self._nodes if node in nodes or node in self._modes], exits)

    def _find_narrowings(self) -> set[Node]:
        """The small activations that are made from a large one, in memory of their own."""
        widest: dict[Node, int] = defaultdict(int)
        small, found = set[Node](), set[Node]()
        for node in self._nodes:
            if node not in self._activations or node in self.derivatives:
                continue
            operands = [each for each in node.all_input_nodes if each in self._activations]
            widest[node] = max([_bytes(node), *(widest[each] for each in operands)])
            if _NARROWING * _bytes(node) <= widest[node]:
                small.add(node)
                if not small.issuperset(operands) and _has_own_memory(node):
                    found.add(node)
        return found


def reachable(nodes: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(pending := list(nodes))
    while pending:
        fresh = set(following(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _modes_among(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that switch autocast, gradients or kernels. They have no value, and every slice runs them."""
    modes: set[Node] = set()
    for node in nodes:
        if node.meta.get("example_value") is None and modes.issuperset(node.all_input_nodes):
            modes.add(node)
    return modes


def _uses_of_changing_memory(
    nodes: Sequence[Node], inputs: Sequence[Node], changing: Collection[Node]
) -> Mapping[int, Sequence[Node]]:
    """For each storage, the nodes that may write to it. If it is known to change, those are all that take it."""
    changed = {storage_of(tensor) for node in nodes for tensor in _tensors(node) if _has_changed(tensor)}
    changed |= _storages(changing)
    steady = _storages(inputs) - _storages(changing)
    uses = defaultdict(list)
    for node in nodes:
        for storage in _storages(node.all_input_nodes) - steady:
            if storage in changed or not node.users:  # `requires_grad_()` leaves no trace in a version
                uses[storage].append(node)
    return uses


def _activations_among(nodes: Sequence[Node]) -> set[Node]:
    """The nodes with a history, unless they come from the weights alone."""
    weights: set[Node] = set()
    for node in nodes:
        sources = [each for each in node.all_input_nodes if _tensors(each)]
        if weights.issuperset(sources) if sources else isinstance(node.meta.get("example_value"), nn.Parameter):
            weights.add(node)
    return {node for node in nodes if any(tensor.grad_fn for tensor in _tensors(node))} - weights


def _running_averages(node: Node) -> set[Node | None]:
    """Those that a norm only updates. If they counted as read, each entry would need all the entries before it."""
    if node.target not in (F.batch_norm, F.instance_norm):
        return set()
    named = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    is_training = named.get("training") is True or named.get("use_input_stats") is True
    return {named.get("running_mean"), named.get("running_var")} if is_training else set()


def _differentiated_by(call: Node) -> list[Node]:
    return tree_leaves(call.args[1] if len(call.args) > 1 else call.kwargs["inputs"])


def _keeps_graph(call: Node) -> bool:
    return any([*call.args[3:5], call.kwargs.get("retain_graph"), call.kwargs.get("create_graph")])


def _tensors(node: Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(node.meta.get("example_value")) if isinstance(leaf, Tensor)]


def _storages(nodes: Iterable[Node]) -> set[int]:
    return {storage_of(tensor) for node in nodes for tensor in _tensors(node)}


def _made_by(nodes: Iterable[Node]) -> set[int]:
    """The storages of those that are computed, and have a gradient."""
    return _storages(node for node in nodes if node.op.startswith("call") and _is_trained(node))


def _has_changed(tensor: Tensor) -> bool:
    return tensor.is_inference() or version_of(tensor) > 0


def _bytes(node: Node) -> int:
    return sum(hint_of(tensor.numel()) * tensor.itemsize for tensor in _tensors(node))


def _is_trained(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in _tensors(node))


def _is_statement(node: Node) -> bool:
    return node.op.startswith("call") and node.meta.get("example_value") is None


def _has_own_memory(node: Node) -> bool:
    is_tensor = node.op.startswith("call") and isinstance(node.meta["example_value"], Tensor)
    return is_tensor and _storages([node]).isdisjoint(_storages(node.all_input_nodes))
