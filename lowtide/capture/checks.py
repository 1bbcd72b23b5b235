"""Makes a graph's checks into ops of their own. The driver runs them, and the passes keep them before every write."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch

from lowtide.capture.bounds import is_surely_within
from lowtide.capture.preconditions import IN_RANGE, REQUIRE
from lowtide.execute.failures import RELEASE_GRADIENTS
from lowtide.graph.checks import ASSERT, InRange, is_check
from lowtide.graph.intrinsics import CUT, Constant, cut_of
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.target.devices import target_of

aten = torch.ops.aten

# Dynamo turns `assert tensor` into `_assert_async`. This prefix on the message distinguishes that from the user's own
# call.
FROM_ASSERT = "AssertionError: "


def with_explicit_checks(graph: Graph, *, generates: bool) -> Graph:
    changes_state = bool(graph.written & set(graph.inputs)) or any(op.target is RELEASE_GRADIENTS for op in graph.ops)
    differentiates = cut_of(graph) is None and any(op.origin.backward for op in graph.ops)
    # A generated kernel would end the process at a bad index, and a lookup that is differentiated here may never run.
    needs_ranges = changes_state or generates or differentiates
    wanted = _wanted_ranges(graph, labels_too=changes_state) if needs_ranges else {}
    graph = _with_range_checks(graph, wanted)
    return _releasing_early(graph.but(ops=[_for_the_driver(op, changes_state) for op in graph.ops]))


def _for_the_driver(op: Op, changes_state: bool) -> Op:
    if op.target is aten._assert_async.msg and op.args[1].startswith(FROM_ASSERT):
        return op.but(target=ASSERT, args=(op.args[0], op.args[1].removeprefix(FROM_ASSERT)))
    if op.target is REQUIRE:
        op = op.but(target=aten._assert_async.msg)
    # Inside a segment, Inductor could move a write ahead of it.
    return op.but(interpreted=True) if changes_state and is_check(op) else op


def _wanted_ranges(graph: Graph, *, labels_too: bool) -> dict[Op, Op]:
    """A separate check for each tensor of indices, since its lookup may be sharded, repeated or follow an update.

    A GPU needs none. There a bad index is a device assertion, after which no state can be read anyway.
    """
    checks: dict[tuple[Any, ...], tuple[Op, Op]] = {}
    for mark in takewhile(lambda op: op.target is not CUT, graph.ops):
        if mark.target is not IN_RANGE or mark.origin.backward or not target_of(mark.args[0].device).is_cpu:
            continue
        indices, start, stop, ignored, is_index_error = mark.args
        if (ignored is None or labels_too) and not is_surely_within(graph, indices, start, stop):
            check = InRange(IndexError if is_index_error else RuntimeError, "Index" if ignored is None else "Target")
            arguments = _unexpanded(graph, indices), start, stop, *([] if ignored is None else [ignored])
            checks.setdefault(arguments, (mark, Op(check, arguments, {}, (), origin=mark.origin)))
    return dict(checks.values())


def _with_range_checks(graph: Graph, checks: Mapping[Op, Op]) -> Graph:
    """Put the checks in the place of their marks, or first if they can be. The other marks are dropped."""
    early = [check for check in checks.values() if _needs_only_integers(graph, check.args[0])]
    # Checked first, the codes of every quantised weight would be unpacked at once.
    early = [check for check in early if not _is_unpacked(graph, check.args[0])]
    replacements: dict[Op, list[Op]] = {op: [] for op in graph.ops if op.target is IN_RANGE}
    replacements |= {mark: [check] for mark, check in checks.items() if check not in early}
    graph = graph.but(ops=[*early, *graph.replacing(replacements).ops])
    if checks:
        graph = ordered(graph, [op for op in graph.ops if isinstance(op.target, Constant)])
    return without_dead_code(graph)


def _unexpanded(graph: Graph, indices: Value) -> Value:
    while (op := graph.producer.get(indices)) and op.name in ("expand", "unsqueeze", "view"):
        indices = op.args[0]
    return indices


def _needs_only_integers(graph: Graph, indices: Value) -> bool:
    """Whether `indices` depends on integers only. Its check can then run first, where it divides no segment."""
    return not any(op.is_ordered or any(x.is_floating for x in op.operands) for op in graph.ancestors([indices]))


def _is_unpacked(graph: Graph, indices: Value) -> bool:
    return any(op.checkpointed and x.dtype is torch.uint8 for op in graph.ancestors([indices]) for x in op.operands)


def _releasing_early(graph: Graph) -> Graph:
    """Free the old gradients right after the last check that comes before their `zero_grad()`."""
    ops = list(graph.ops)
    if release := next((op for op in ops if op.target is RELEASE_GRADIENTS), None):
        checks = [index for index in range(ops.index(release)) if is_check(ops[index])]
        ops.remove(release)
        ops.insert(max(checks, default=-1) + 1, release)
    return graph.but(ops=ops)
