"""Rewriting a graph so that what comes after a boundary repeats some ops instead of keeping their results."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import torch

from lowtide.compat.generators import with_generator
from lowtide.graph.intrinsics import RandomState, Replay, fence
from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.kinds import compares_bits, is_heavy
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.recompute.exposure import with_exposed_copied
from lowtide.target.devices import target_of


def with_repeats(graph: Graph, boundary: int, repeated: Collection[Op]) -> Graph:
    """Each op is repeated just before its first reader. A draw is replayed from the generator's earlier state."""
    compared = [graph.base(value) for op in graph.ops[boundary:] if compares_bits(op) for value in op.operands]
    repeated = set(repeated).difference(map(graph.producer.get, compared))
    before, states = with_states(graph.ops[: boundary + 1], {op for op in repeated if op.is_ordered})
    after: list[Op] = []
    renamed: dict[Value, Value] = {}
    calls = [op for op in graph.ops[boundary + 1 :] if not op.is_view]
    # A matmul's two gradients are computed one after the other. Repeat the operands of both before the first, while
    # neither gradient takes memory yet.
    twins = {first: second.operands for first, second in pairwise(calls) if is_heavy(first) and is_heavy(second)}
    for op in graph.ops[boundary + 1 :]:
        if op.is_view and graph.producer.get(graph.base(op.result)) in repeated:
            after.append(op)  # An output may need this view. Other readers get a new view of the repeated value.
            continue
        block = sorted(
            _missing(graph, (*op.operands, *twins.get(op, ())), repeated, renamed), key=graph.position.__getitem__
        )
        # Without a fence, Inductor would run this block early, with the previous one, and hold the results of both.
        after += [fence()] if any(map(is_heavy, block)) else []
        after += [(replayed(each, states[each]) if each in states else each).copied(renamed) for each in block]
        after.append(op.reading(renamed))
    return with_exposed_copied(without_dead_code(graph.but(ops=before + after)))


def can_be_replayed(op: Op) -> bool:
    """Whether backward may repeat `op` although it is ordered.

    A plain draw is repeated with a generator of its own. Attention with dropout needs the global one, and a custom op
    may have any effect. Those are repeated only under the user's checkpoint, where eager repeats them too.
    """
    if not op.is_ordered:
        return False
    if isinstance(op.target, Intrinsic) or op.writes or not op.values or op.named.get("generator") is not None:
        return False
    return op.checkpointed or with_generator(op.target, op.result.device) is not None


def with_states(ops: Sequence[Op], draws: Collection[Op]) -> tuple[list[Op], dict[Op, Op]]:
    """Save the generator's state before each of `draws`. Returns the new ops, and each draw's state op."""
    effects = [op for op in ops if op.is_ordered]
    taken = {draw: state for state, draw in pairwise(effects) if isinstance(state.target, RandomState)}
    added = {draw: _state_before(draw) for draw in draws if draw not in taken}
    recorded = {draw: (state, _for_the_driver(draw)) for draw, state in added.items()}
    return [each for op in ops for each in recorded.get(op, (op,))], taken | added


def _for_the_driver(draw: Op) -> Op:
    """A custom op would otherwise run inside a segment, where the state cannot be read just before it."""
    return draw if draw.is_random else draw.but(interpreted=True)


def _state_before(draw: Op) -> Op:
    device = draw.result.device
    reads_the_hosts = target_of(device).is_cpu or with_generator(draw.target, device) is None
    size = torch.get_rng_state().numel() if reads_the_hosts else 16
    return Op(RandomState(device), (), {}, (Value(f"state_{draw.result}", (size,), (1,), torch.uint8),))


def replayed(draw: Op, state: Op) -> Op:
    return draw.but(target=Replay(draw.target, draw.result.device), args=(state.result, *draw.args))


def _missing(
    graph: Graph, read: Sequence[Value], repeated: Collection[Op], renamed: dict[Value, Value]
) -> Iterator[Op]:
    pending, seen = list(read), set()
    while pending:
        value = pending.pop()
        is_missing = value not in renamed and graph.producer.get(graph.base(value)) in repeated
        if is_missing and (op := graph.producer[value]) not in seen:
            seen.add(op)
            pending += op.operands
            yield op
