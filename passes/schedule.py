"""Runs whatever frees memory as soon as it is legal.

Written out, an optimizer's updates come after all of backward. Each can run once its gradient is complete and the old
weight has been read for the last time, and its gradient dies with it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from lowtide.graph.checks import is_check
from lowtide.graph.intrinsics import CUT, cut_of, fence
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy
from lowtide.graph.order import dependences, ordered
from lowtide.graph.updates import Update, is_elementwise, is_scalar, updates_of
from lowtide.policy import policy
from lowtide.proposals import Candidate, Context, Proposal, summary


def schedule(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph, rewrites = candidate.graph, []
    large, small = _by_size(graph, updates_of(graph))
    if large:
        _explain_waits(graph, large, context)
        graph = _updates_early(graph, large, small)
        targets = [(update.target(graph).describe(graph.sizes), update.origin) for update in large]
        rewrites = [summary("schedule", [(f"updates {name} as soon as it can", origin) for name, origin in targets])]
    # Only for ATen. Inductor orders a segment's ops itself, and moving one out would undo a fusion.
    shrunk, moved = shrinking_ops_early(graph) if context.options.executor == "aten" else (graph, [])
    if moved and context.model.estimate(shrunk).peak < context.model.estimate(graph).peak:
        graph = shrunk
        rewrites = rewrites or [summary("schedule", [(f"runs {op.name} as soon as it can", op.origin) for op in moved])]
    if rewrites:
        yield Proposal(graph, rewrites)


def _by_size(graph: Graph, updates: list[Update]) -> tuple[list[Update], list[Update]]:
    if cut_of(graph):
        return [], []  # these are a forward's buffers, which must stay on their side of the cut
    sizes = {update: graph.nbytes(update.target(graph)) for update in updates}
    room, small = policy().batched_updates * max(sizes.values(), default=0), set()
    for update in sorted(updates, key=sizes.__getitem__):
        room -= sizes[update]
        if room >= 0 or update.target(graph).numel == 1:
            small.add(update)
    return [update for update in updates if update not in small], [update for update in updates if update in small]


def _explain_waits(graph: Graph, updates: list[Update], context: Context) -> None:
    last, count = Counter(update.ready_after for update in updates).most_common(1)[0]
    if check := _check_on_a_gradient(graph, updates):
        hint = "a check on the loss needs no wait"
        context.refuse("schedule", "updates wait for a check that comes after their gradients", check.origin, hint)
    elif last is not None and count > 1 and last.values and last.result.numel == 1:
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


def _check_on_a_gradient(graph: Graph, updates: list[Update]) -> Op | None:
    """The graph's last check, if it holds up several updates: their gradients are made before it can run."""
    check = next(filter(is_check, reversed(graph.ops)), None)
    heavy = filter(is_heavy, graph.ancestors(check.operands if check else ()))
    needed = max(map(graph.position.__getitem__, heavy), default=-1)
    waiting = [update for update in updates if any(is_heavy(op) and graph.position[op] <= needed for op in update.own)]
    return check if len(waiting) > 1 else None


def _reaches(graph: Graph, op: Op, kept: set[Value]) -> bool:
    """Is its result among `kept`, itself or as a copy?"""
    copies = (user for user in graph.users[op.result] if user.is_view or user.name in ("clone", "copy"))
    return graph.root(op.result) in kept or any(_reaches(graph, user, kept) for user in copies)


def _updates_early(graph: Graph, large: list[Update], small: list[Update]) -> Graph:
    """Each large update runs whole, as soon as it can. No op moves later."""
    due: dict[Op, list[Update]] = defaultdict(list)
    begins = {update: next(op for op in update.own if not (op.is_view or is_scalar(op))) for update in large}
    # If several updates become ready together, a later layer's runs first, as in backward. It frees memory that the
    # others do not need.
    for update in sorted(large, key=lambda update: graph.position[begins[update]]):
        # An update that needs only inputs stays where it is, so that it does not overtake a forward that may fail.
        due[update.ready_after or begins[update]].append(update)
    # it runs before each update starts, so that the update may work in place
    checks = list(filter(is_check, graph.ops))[-1:]
    steps = {op: [x for u in updates for x in (*checks, *u.writes, *u.followers)] for op, updates in due.items()}
    wish = [each for op in graph.ops for each in (op, *steps.get(op, ()))]
    alone = [[{*update.own, *update.followers}] for update in large]
    return _fenced(ordered(graph, wish), [*alone, _batches(graph, small)])


def _batches(graph: Graph, updates: list[Update]) -> list[set[Op]]:
    """Batches of like updates, and a last one for what is left over."""
    alike: dict[object, list[Update]] = defaultdict(list)
    for update in updates:
        alike[update.target(graph).shape, tuple(op.target for op in update.own if not is_scalar(op))].append(update)
    size = policy().update_batch
    common = [each for each in alike.values() if len(each) >= policy().common_updates]
    batches = [each[start : start + size] for each in common for start in range(0, len(each), size)]
    full = [batch for batch in batches if len(batch) == size]
    batched = {update for batch in full for update in batch}
    rest = [update for update in updates if update not in batched]
    return [{op for update in batch for op in (*update.own, *update.followers)} for batch in (*full, rest) if batch]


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


def _fenced(graph: Graph, updates: list[list[set[Op]]]) -> Graph:
    """Put fences around each update's final chain of ops, so that it becomes a segment of its own.

    Inductor then cannot move it, and updates of one shape share their code. The batches of small updates form one chain
    together, which is divided among them.
    """
    runs: dict[Op, list[Op]] = {}
    for parts in filter(None, updates):
        own = set().union(*parts)
        start = end = max(map(graph.position.__getitem__, own))
        while start and _is_link(graph.ops[start - 1], own):
            start -= 1
        run = graph.ops[start : end + 1]
        scalars = _independent_scalars(run)
        segments = [[op for op in run if op not in scalars and (op in part or part is parts[-1])] for part in parts]
        runs[run[0]] = [fence(), *(op for ops in (scalars, *segments) for op in (*ops, fence()))]
    wish = list(dict.fromkeys(each for op in graph.ops for each in runs.get(op, (op,))))
    return ordered(graph.but(ops=[*graph.ops, *(op for op in wish if op not in graph.position)]), wish)


def _is_link(op: Op, own: set[Op]) -> bool:
    if op not in own:
        return op.is_view or (is_scalar(op) and not op.writes)
    return is_scalar(op) or bool(op.writes) or is_elementwise(op)


def _independent_scalars(run: tuple[Op, ...]) -> dict[Op, None]:
    """The ops on scalars that can run first. Fused into the chain, they would be repeated for every element."""
    scalars: dict[Op, None] = {}
    later: set[Value] = set()
    for op in run:
        if is_scalar(op) and later.isdisjoint(op.operands):
            scalars[op] = None
        else:
            later.update(op.values)
    return scalars
