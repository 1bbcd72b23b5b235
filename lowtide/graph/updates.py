"""A graph's updates: sets of writes to inputs, such as a weight and its two moments, and the ops that serve them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from lowtide.graph.checks import is_check, writes_an_input
from lowtide.graph.ir import Graph, Op, Origin, Value
from lowtide.graph.kinds import is_eviction, is_pointwise, is_reduction
from lowtide.graph.order import dependences


@dataclass(eq=False)
class Update:
    writes: list[Op]
    own: list[Op] = field(default_factory=list)  # the ops that serve no other update
    followers: list[Op] = field(default_factory=list)  # other readers of its tensors, which would keep them alive
    ready_after: Op | None = None  # the last op that it needs and that stays where it is

    @property
    def origin(self) -> Origin:
        return next((op for op in reversed(self.own) if not op.writes and op.result.numel != 1), self.writes[0]).origin

    def target(self, graph: Graph) -> Value:
        return max((write.writes[0] for write in self.writes), key=graph.nbytes)


def updates_of(graph: Graph) -> list[Update]:
    writes = [op for op in graph.ops if writes_an_input(graph, op)]
    updates = [Update(group) for group in _merged_with_readers(graph, _sharing_tensors(graph, writes))]
    served, needs = _served(graph, [update.writes for update in updates]), dependences(graph)
    latest: dict[Op, int] = {}
    for index, op in enumerate(graph.ops):
        is_own = served[op].bit_count() == 1 and not op.is_ordered
        if is_own:
            updates[served[op].bit_length() - 1].own.append(op)
        moves = is_own or op.is_view or is_scalar(op) or (not served[op] and (is_elementwise(op) or is_check(op)))
        latest[op] = max((latest[need] for need in needs[op]), default=-1) if moves else index
    for update in updates:
        index = max(latest[write] for write in update.writes)
        update.ready_after = graph.ops[index] if index >= 0 else None
        tensors = {value for op in update.own for value in op.values if value.numel == update.target(graph).numel}
        pending = [user for value in tensors for user in graph.users[value]]
        while pending:
            if not served[op := pending.pop()] and is_elementwise(op) and latest[op] <= index:
                served[op] = -1
                update.followers.append(op)
                pending += (user for value in op.values if value.numel != 1 for user in graph.users[value])
        update.followers.sort(key=graph.position.__getitem__)
    return updates


def _sharing_tensors(graph: Graph, writes: list[Op]) -> list[list[Op]]:
    """Writes belong together when elementwise ops compute them from a common tensor of their own size."""
    leader: dict[object, object] = {}

    def find(item: object) -> object:
        while (parent := leader.setdefault(item, item)) is not item:
            leader[item], item = leader[parent], parent
        return item

    for write in writes:
        size = write.writes[0].numel
        pending = list(write.operands) if size != 1 else []
        while pending:
            if (value := pending.pop()).numel != size:
                continue
            known = value in leader
            leader[find(value)] = find(write)
            if not known and (op := graph.producer.get(value)) and is_elementwise(op):
                pending += op.operands
    groups: dict[object, list[Op]] = defaultdict(list)
    for write in writes:
        groups[find(write)].append(write)
    return list(groups.values())


def _merged_with_readers(graph: Graph, groups: list[list[Op]]) -> list[list[Op]]:
    """A step count, or a moment that reaches its weight through matmuls, joins the one group that reads it."""
    served = _served(graph, groups)
    for index, group in enumerate(groups):
        sources = [graph.producer[x] for write in group for x in write.operands if x in graph.producer]
        sources += [user for write in group if is_scalar(write) for user in graph.users[write.writes[0]]]
        readers = 0
        for op in sources:
            readers |= served[op] & ~(1 << index)
        if readers.bit_count() == 1 and (other := groups[readers.bit_length() - 1]):
            other += group
            group.clear()
    return [sorted(group, key=graph.position.__getitem__) for group in groups if group]


def _served(graph: Graph, groups: list[list[Op]]) -> dict[Op, int]:
    """For each op, a bit for every group that its results reach."""
    served = {write: 1 << index for index, group in enumerate(groups) for write in group}
    for op in reversed(graph.ops):
        bits = served.setdefault(op, 0)
        for operand in op.operands:
            if producer := graph.producer.get(operand):
                served[producer] = served.get(producer, 0) | bits
    return served


def is_scalar(op: Op) -> bool:
    return bool(op.values) and not op.is_ordered and all(value.numel == 1 for value in (*op.operands, *op.values))


def is_elementwise(op: Op) -> bool:
    """Counting a reduction too: it reads its operand once, in any order."""
    return op.is_view or is_pointwise(op) or is_reduction(op) or is_eviction(op)
