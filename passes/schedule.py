"""Runs whatever frees memory as soon as it is legal.

An update is a set of writes to inputs, such as a weight and its two moments, with the ops that serve them alone.
Written out, it comes after all of backward. It can run once its gradient is complete and the old weight has been
read for the last time, and its gradient dies with it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lowtide.graph.intrinsics import CUT, cut_of, fence
from lowtide.graph.ir import Graph, Op, Origin, Value
from lowtide.graph.kinds import is_eviction, is_heavy, is_pointwise, is_reduction
from lowtide.graph.order import dependences, ordered
from lowtide.passes.context import Candidate, Context, Proposal, summary

# The smallest updates wait for the end, where they share one generated segment: up to this share of the largest in all.
_BATCHED = 1 / 16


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


def schedule(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, rewrites = candidate.graph, []
    large, small = _by_size(graph, updates_of(graph))
    if large:
        _explain_waits(graph, large, context)
        graph = _updates_early(graph, large, small)
        targets = [(update.target(graph).describe(graph.sizes), update.origin) for update in large]
        rewrites = [summary("schedule", [(f"updates {name} as soon as it can", origin) for name, origin in targets])]
    # Generated code orders itself, and moving an op out of its segment would undo a fusion.
    shrunk, moved = shrinking_ops_early(graph) if context.options.executor == "aten" else (graph, [])
    if moved and context.model.estimate(shrunk).peak < context.model.estimate(graph).peak:
        graph = shrunk
        rewrites = rewrites or [summary("schedule", [(f"runs {op.name} as soon as it can", op.origin) for op in moved])]
    if rewrites:
        yield Proposal(graph, rewrites)


def updates_of(graph: Graph) -> list[Update]:
    inputs = set(graph.inputs)
    writes = [op for op in graph.ops if any(graph.root(value) in inputs for value in op.writes)]
    updates = [Update(group) for group in _merged_with_readers(graph, _sharing_tensors(graph, writes))]
    served, needs = _served(graph, [update.writes for update in updates]), dependences(graph)
    latest: dict[Op, int] = {}
    for index, op in enumerate(graph.ops):
        is_own = served[op].bit_count() == 1 and not op.is_ordered
        if is_own:
            updates[served[op].bit_length() - 1].own.append(op)
        moves = is_own or op.is_view or _is_scalar(op) or (not served[op] and _is_elementwise(op))
        latest[op] = max((latest[need] for need in needs[op]), default=-1) if moves else index
    for update in updates:
        index = max(latest[write] for write in update.writes)
        update.ready_after = graph.ops[index] if index >= 0 else None
        tensors = {value for op in update.own for value in op.values if value.numel == update.target(graph).numel}
        pending = [user for value in tensors for user in graph.users[value]]
        while pending:
            if not served[op := pending.pop()] and _is_elementwise(op) and latest[op] <= index:
                served[op] = -1
                update.followers.append(op)
                pending += (user for value in op.values if value.numel != 1 for user in graph.users[value])
        update.followers.sort(key=graph.position.__getitem__)
    return updates


def _by_size(graph: Graph, updates: list[Update]) -> tuple[list[Update], list[Update]]:
    if cut_of(graph):
        return [], []  # these are a forward's buffers, which must stay on their side of the cut
    sizes = {update: graph.nbytes(update.target(graph)) for update in updates}
    room, small = _BATCHED * max(sizes.values(), default=0), set()
    for update in sorted(updates, key=sizes.__getitem__):
        room -= sizes[update]
        if room >= 0 or update.target(graph).numel == 1:
            small.add(update)
    return [update for update in updates if update not in small], [update for update in updates if update in small]


def _explain_waits(graph: Graph, updates: list[Update], context: Context) -> None:
    last, count = Counter(update.ready_after for update in updates).most_common(1)[0]
    if last is not None and count > 1 and last.values and last.result.numel == 1:
        reason = "updates wait for a number that needs all their gradients, such as a global norm"
        hint = 'clipping by value needs no wait, and budget="min" may keep factors in place of gradients'
        context.refuse("schedule", reason, last.origin, hint)
    kept = set(map(graph.root, graph.returned))
    for update in updates:
        size = update.target(graph).numel
        if left := [op for op in update.own if is_heavy(op) and op.result.numel == size and _reaches(graph, op, kept)]:
            hint = "call zero_grad() inside the step, after optimizer.step()"
            context.refuse("schedule", "gradients outlive the step, so updates cannot free them", left[0].origin, hint)
            break


def _reaches(graph: Graph, op: Op, kept: set[Value]) -> bool:
    """Is its result among `kept`, itself or as a copy?"""
    copies = (user for user in graph.users[op.result] if user.is_view or user.name in ("clone", "copy"))
    return graph.root(op.result) in kept or any(_reaches(graph, user, kept) for user in copies)


def _updates_early(graph: Graph, large: list[Update], small: list[Update]) -> Graph:
    """Each large update runs whole, as soon as it can. No op moves later."""
    due: dict[Op, list[Update]] = defaultdict(list)
    for update in large:
        # One that needs only inputs must not overtake a forward that may still fail.
        begins = next(op for op in update.own if not (op.is_view or _is_scalar(op)))
        due[update.ready_after or begins].append(update)
    wish = [each for op in graph.ops for each in (op, *(x for u in due.get(op, ()) for x in (*u.writes, *u.followers)))]
    batch = {op for update in small for op in update.own}
    return _fenced(ordered(graph, wish), [*({*update.own, *update.followers} for update in large), batch])


def shrinking_ops_early(graph: Graph) -> tuple[Graph, list[Op]]:
    """The graph with each op that frees more than it allocates run as soon as it can, and those that moved."""
    needs = dependences(graph)
    followers: dict[Op, list[Op]] = defaultdict(list)
    for op, earlier in needs.items():
        for need in set(earlier):
            followers[need].append(op)
    waiting = {op: len(set(earlier)) for op, earlier in needs.items()}
    readers: dict[Value, set[Op]] = defaultdict(set)
    for op in graph.ops:
        for operand in () if op.is_view else op.operands:
            readers[graph.root(operand)].add(op)
    kept = {*graph.inputs, *map(graph.root, graph.returned)}
    cut = next((index for index, op in enumerate(graph.ops) if op.target is CUT), -1)

    def shrinks(op: Op) -> bool:
        roots = {graph.root(operand) for operand in op.operands} - kept
        freed = sum(graph.nbytes(root) for root in roots if readers[root] == {op})
        return freed > sum(map(graph.nbytes, op.values)) and not (op.writes or op.is_ordered)

    order: dict[Op, None] = {}
    moved: list[Op] = []
    for now, wanted in enumerate(graph.ops):
        pending = [] if wanted in order else [wanted]
        while pending:
            if (op := pending.pop()) in order:
                continue
            order[op] = None
            moved += [op] if op is not wanted and not op.is_view else []
            waiting.update({follower: waiting[follower] - 1 for follower in followers[op]})
            freed_of_op = [readers[graph.root(operand)] for operand in op.operands]
            for rest in freed_of_op:
                rest.discard(op)
            candidates = [*followers[op], *(next(iter(rest)) for rest in freed_of_op if len(rest) == 1)]
            for other in candidates:
                same_side = (graph.position[other] > cut) == (now >= cut)
                if not waiting[other] and same_side and (other.is_view or shrinks(other)):
                    pending.append(other)
    return graph.but(ops=order), moved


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
            if not known and (op := graph.producer.get(value)) and _is_elementwise(op):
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
        sources += [user for write in group if _is_scalar(write) for user in graph.users[write.writes[0]]]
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


def _is_scalar(op: Op) -> bool:
    return bool(op.values) and not op.is_ordered and all(value.numel == 1 for value in (*op.operands, *op.values))


def _fenced(graph: Graph, updates: list[set[Op]]) -> Graph:
    """Each update's last run of ops as a segment, which Inductor cannot reorder and updates of one shape share."""
    runs: dict[Op, list[Op]] = {}
    for own in filter(None, updates):
        start = end = max(map(graph.position.__getitem__, own))
        while start and _is_link(graph.ops[start - 1], own):
            start -= 1
        run = graph.ops[start : end + 1]
        scalars = _independent_scalars(run)
        runs[run[0]] = [fence(), *scalars, fence(), *(op for op in run if op not in scalars), fence()]
    wish = list(dict.fromkeys(each for op in graph.ops for each in runs.get(op, (op,))))
    return ordered(graph.but(ops=[*graph.ops, *(op for op in wish if op not in graph.position)]), wish)


def _is_link(op: Op, own: set[Op]) -> bool:
    if op not in own:
        return op.is_view or (_is_scalar(op) and not op.writes)
    return _is_scalar(op) or bool(op.writes) or _is_elementwise(op)


def _is_elementwise(op: Op) -> bool:
    """Counting a reduction too: it reads its operand once, in any order."""
    return op.is_view or is_pointwise(op) or is_reduction(op) or is_eviction(op)


def _independent_scalars(run: tuple[Op, ...]) -> dict[Op, None]:
    """The ops on scalars that can run first. Fused into the chain, they would be repeated for every element."""
    scalars: dict[Op, None] = {}
    later: set[Value] = set()
    for op in run:
        if _is_scalar(op) and later.isdisjoint(op.operands):
            scalars[op] = None
        else:
            later.update(op.values)
    return scalars
