"""Which ops of a folded graph are the body, after any number of passes, and in which runs the layers repeat them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from lowtide.graph.cached import remembered
from lowtide.graph.checks import writes_an_input
from lowtide.graph.intrinsics import CUT, RandomState, is_fence
from lowtide.graph.ir import Graph, Op, Stack, Value
from lowtide.graph.layers.ports import Collect, Enter, Leave, Pick, Port


class EntangledError(ValueError):
    """The body is tied to what surrounds it other than through ports, so it cannot be repeated."""


@dataclass(eq=False)
class Run:
    """Calls of a body that one layer finishes before the next layer starts them."""

    stack: Stack
    calls: list[Op] = field(default_factory=list)
    descending: bool | None = None  # None until it has an `Enter`


@dataclass(frozen=True)
class Runs:
    """`steps` are the graph's calls in order, with those of a body gathered in runs. `stack_of` has the bodies' ops."""

    steps: Sequence[Op | Run]
    stack_of: dict[Op, Stack]


def copies(graph: Graph, op: Op | None) -> int:
    """How many ops `op` stands for."""
    stack = runs_of(graph).stack_of.get(op) if graph.stacks and op else None
    return stack.count if stack else 1


def bytes_in_all_layers(graph: Graph, value: Value) -> int:
    maker = graph.producer.get(value)
    return graph.nbytes(value) * (1 if maker and isinstance(maker.target, (Leave, Collect)) else copies(graph, maker))


@remembered
def runs_of(graph: Graph) -> Runs:
    if not graph.stacks:
        return Runs((), {})
    owner = {value: stack for stack in graph.stacks for value in stack.counterparts}
    stack_of = _readers_of_the_body(graph, owner)
    _adopt_helpers(graph, owner, stack_of)
    _check_closed(graph, owner, stack_of)
    return Runs(_steps(graph, stack_of), stack_of)


def _readers_of_the_body(graph: Graph, owner: dict[Value, Stack]) -> dict[Op, Stack]:
    """Whatever reads a value of the body is part of it, and so is every effect between `Enter` and `Leave`."""
    stack_of: dict[Op, Stack] = {}
    entered: Stack | None = None
    for op in graph.ops:
        target = op.target
        if isinstance(target, Port):
            stack_of[op] = target.stack
            entered = target.stack if isinstance(target, Enter) else None if isinstance(target, Leave) else entered
            owner.update(dict.fromkeys(op.values if isinstance(target, (Enter, Pick)) else (), target.stack))
            continue
        stack = entered if entered and op.is_ordered else None
        for value in (*op.operands, *op.values):
            if (other := owner.get(value)) and other is not stack:
                if stack:
                    raise EntangledError(f"{op.name} reads two stacks of layers")
                stack = other
        if stack:
            stack_of[op] = stack
            owner.update(dict.fromkeys(op.values, stack))
    return stack_of


def _adopt_helpers(graph: Graph, owner: dict[Value, Stack], stack_of: dict[Op, Stack]) -> None:
    """A pass may add an op that only the body reads, such as zeros to add into. Each layer then gets its own."""
    shared = {value for stack in graph.stacks for value in stack.shared}.union(map(graph.base, graph.returned))
    following: Stack | None = None
    for op in reversed(graph.ops):
        if op.is_view or is_fence(op):
            continue
        is_free = following and op not in stack_of and not op.is_ordered and shared.isdisjoint(op.values)
        if following and is_free and op.values and not (op.writes and writes_an_input(graph, op)):
            views, readers = [], [reader for value in op.values for reader in graph.users[value]]
            for reader in readers:
                if reader.is_view and reader not in stack_of:
                    views.append(reader)
                    readers += (user for value in reader.values for user in graph.users[value])
            calls = [reader for reader in readers if reader not in views]
            if all(stack_of.get(each) is following and not isinstance(each.target, (Enter, Pick)) for each in calls):
                stack_of.update(dict.fromkeys((op, *views), following))
                owner.update({value: following for each in (op, *views) for value in each.values})
        following = stack_of.get(op)


def _check_closed(graph: Graph, owner: dict[Value, Stack], stack_of: dict[Op, Stack]) -> None:
    for op, stack in stack_of.items():
        takes_from_outside = isinstance(op.target, (Enter, Pick))
        if op.target is CUT or (takes_from_outside and any(value in owner for value in op.operands)):
            raise EntangledError("a value of the body leaves it without a port")
        if any(owner.get(graph.root(value)) is not stack for value in op.writes):
            raise EntangledError(f"{op.name} writes to a tensor that all layers share")
    own_outputs = {positions[0] for stack in graph.stacks for positions in stack.outputs}
    for position, value in enumerate(graph.outputs):
        if isinstance(value, Value) and (value in owner) != (position in own_outputs):
            raise EntangledError("an output has moved into or out of the body")
    effects = [op for op in graph.ops if op.is_ordered]
    for state, draw in pairwise(effects):
        if isinstance(state.target, RandomState) and stack_of.get(state) is not stack_of.get(draw):
            raise EntangledError("a draw and its recorded state are on different sides of a port")


def _steps(graph: Graph, stack_of: dict[Op, Stack]) -> list[Op | Run]:
    """Between `Enter` and `Leave` a run cannot end, so an op from outside goes ahead of the run, or else after it."""
    steps: list[Op | Run] = []
    run: Run | None = None
    is_entered = False
    after: list[Op] = []
    late: set[Value] = set()  # what exists only once the run has ended
    for op in (op for op in graph.ops if not op.is_view):
        stack, target = stack_of.get(op), op.target
        waits = bool(late) and any(graph.base(value) in late for value in op.operands)
        if run and is_fence(op):
            run.calls.append(op)
            continue
        if run and is_entered and stack is None:
            if waits or _overwrites_an_operand(graph, op, [*run.calls, *after]):
                after.append(op)
                late.update(op.values)
            else:
                steps.insert(-1, op)
            continue
        is_second_pass = isinstance(target, Enter) and run is not None and run.descending is not None
        if run and (stack is not run.stack or waits or is_second_pass):
            if is_entered:
                raise EntangledError(f"{op.name} needs a result of all layers while one of them runs")
            steps += after
            run, after, late = None, [], set()
        if stack is None:
            steps.append(op)
            continue
        if run is None:
            steps.append(run := Run(stack))
        run.calls.append(op)
        if isinstance(target, Enter):
            run.descending, is_entered = target.descending, True
        elif isinstance(target, (Leave, Collect)):
            late.update(op.values)
            is_entered &= isinstance(target, Collect)
    return steps + after


def _overwrites_an_operand(graph: Graph, op: Op, earlier: Sequence[Op]) -> bool:
    if not op.writes:
        return False
    read = (graph.root(value) for each in earlier for value in each.operands)
    return writes_an_input(graph, op) or not set(map(graph.root, op.writes)).isdisjoint(read)
