"""What must run before what, and orders that respect it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lowtide.graph.checks import is_check
from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value


class CycleError(ValueError):
    """No order satisfies the dependences."""


def dependences(graph: Graph) -> dict[Op, list[Op]]:
    """For each op, those that must precede it: by data, by the order of effects, and around writes in place.

    A write to an input also follows the checks before it, so that one that fails finds the inputs unchanged.

    Effects and writes are read from the graph's present order, which must be right about them. It need not be
    right about data: a pass may put an op before its operands, and have `ordered` fetch them.
    """
    producer, written = graph.producer, graph.written
    needs = {op: [producer[value] for value in op.operands if value in producer] for op in graph.ops}
    last_effect: Op | None = None
    last_check: Op | None = None
    last_write: dict[Value, Op] = {}
    readers: dict[Value, list[Op]] = defaultdict(list)
    input_writes: list[Op] = []
    inputs, cut = set(graph.inputs), None
    for op in graph.ops:
        if op.is_ordered:
            needs[op] += [last_effect] if last_effect else []
            last_effect, last_check = op, op if is_check(op) else last_check
        if op.target is CUT:
            cut = op
            needs[op] += input_writes
        if not written or op.is_view:
            continue
        for root in (root for root in map(graph.root, op.operands) if root in written):
            needs[op] += [last_write[root]] if root in last_write else []
            readers[root].append(op)
        for root in map(graph.root, op.writes):
            needs[op] += [reader for reader in readers.pop(root, ()) if reader is not op]
            last_write[root] = op
            if root in inputs:  # the user can see on which side of the cut an input changes
                input_writes.append(op)
                needs[op] += [earlier for earlier in (cut, last_check) if earlier and earlier is not op]
    return needs


def ordered(graph: Graph, wish: Iterable[Op] | None = None) -> Graph:
    """The graph with its ops in the order of `wish`, each preceded by whatever it needs that has not run yet.

    Ops that `wish` leaves out and that nothing needs come last, in their present order.
    """
    return graph.but(ops=topological([*(wish or ()), *graph.ops], dependences(graph), graph.position))


def topological(wish: Sequence[Op], needs: Mapping[Op, Sequence[Op]], position: Mapping[Op, int]) -> list[Op]:
    order: list[Op] = []
    done: set[Op] = set()
    for wanted in wish:
        if wanted in done:
            continue
        if all(need in done for need in needs[wanted]):
            fetched = [wanted]
        else:
            fetched = _depth_first(sorted(_missing(wanted, needs, done), key=position.__getitem__), needs, done)
        order += fetched
        done.update(fetched)
    return order


def _missing(wanted: Op, needs: Mapping[Op, Sequence[Op]], done: set[Op]) -> set[Op]:
    missing, pending = {wanted}, [wanted]
    while pending:
        for need in needs[pending.pop()]:
            if need not in done and need not in missing:
                missing.add(need)
                pending.append(need)
    return missing


def _depth_first(ops: Sequence[Op], needs: Mapping[Op, Sequence[Op]], done: set[Op]) -> list[Op]:
    order: dict[Op, None] = {}
    entered: set[Op] = set()
    for start in ops:
        stack = [] if start in entered else [(start, iter(needs[start]))]
        entered.add(start)
        while stack:
            op, remaining = stack[-1]
            need = next((need for need in remaining if need not in done and need not in order), None)
            if need is None:
                order[op] = None
                stack.pop()
            elif need in entered:
                raise CycleError(f"{need!r} needs itself")
            else:
                entered.add(need)
                stack.append((need, iter(needs[need])))
    return list(order)
