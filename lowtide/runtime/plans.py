"""Keeps plans on disk, keyed on the graph that they are for, so that a new process does not search again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide import errors
from lowtide.cache.environment import environment
from lowtide.cache.store import Entry
from lowtide.graph.intrinsics import Constant
from lowtide.graph.ir import Graph, Value
from lowtide.options import Options
from lowtide.search.pick import Goal
from lowtide.search.planner import Plan


def cached_plan(
    graph: Graph, options: Options, goal: Goal, spare: frozenset[Value], search: Callable[[], Plan]
) -> Plan:
    """What `search()` gave for an equal graph at equal sizes, or else what it gives now.

    A plan shares values and ops with its graph, so a loaded plan is given those of `graph`.
    """
    values = [*graph.inputs, *graph.producer]

    def description() -> tuple[Any, ...]:
        devices = (value.device for value in values)
        return graph, [value in spare for value in values], options, goal, environment(devices, options.executor)

    entry = Entry.of("plan", description)
    if entry.key is None:
        return search()
    shared = [*values, *graph.ops, *(op.target for op in graph.ops if isinstance(op.target, Constant))]
    planned = entry.load(shared)
    entry.note(hit=planned is not None)
    if planned is None:
        failures = errors.survived.total()
        planned = search()
        if errors.survived.total() == failures:  # A failure may not recur. If it does, it must warn again.
            entry.save(planned, shared)
    return planned
