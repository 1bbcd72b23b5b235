"""Makes a graph's checks into ops of their own. The driver runs them, and the passes keep them before every write."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lowtide.execute.failures import RELEASE_GRADIENTS
from lowtide.graph.checks import ASSERT, InRange, is_check
from lowtide.graph.intrinsics import CUT, Constant
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS
from lowtide.graph.order import ordered
from lowtide.target.devices import target_of

aten = torch.ops.aten

# Dynamo turns `assert tensor` into `_assert_async`. This prefix on the message distinguishes that from the user's own
# call.
FROM_ASSERT = "AssertionError: "

_LABELS = InRange(IndexError, "Target")
# The ops that take `index` along `dim`, and the error that ATen raises for each.
_ALONG_A_DIMENSION: dict[str, type[Exception]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), RuntimeError),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), IndexError),
}


def with_explicit_checks(graph: Graph, *, generates: bool) -> Graph:
    changes_state = bool(graph.written & set(graph.inputs)) or any(op.target is RELEASE_GRADIENTS for op in graph.ops)
    graph = graph.but(ops=[_for_the_driver(op, changes_state) for op in graph.ops])
    if changes_state or generates:  # a bad index in a generated kernel would end the process
        graph = _with_range_checks(graph, labels_too=changes_state)
    return _releasing_early(graph)


def _for_the_driver(op: Op, changes_state: bool) -> Op:
    if op.target is aten._assert_async.msg and op.args[1].startswith(FROM_ASSERT):
        return op.but(target=ASSERT, args=(op.args[0], op.args[1].removeprefix(FROM_ASSERT)))
    # Inside a segment, Inductor could move a write ahead of it.
    return op.but(interpreted=True) if changes_state and is_check(op) else op


def _with_range_checks(graph: Graph, *, labels_too: bool) -> Graph:
    """Add a separate check for each tensor of indices, since its lookup may be sharded, repeated or follow an update.

    A GPU needs none. There a bad index is a device assertion, after which no state can be read anyway.
    """
    first: list[Op] = []
    replacements: dict[Op, list[Op]] = {}
    seen: set[tuple[Any, ...]] = set()
    for op in graph.ops:
        if op.target is CUT:
            break
        for check, indices, *bounds in () if op.origin.backward else _ranges(op):
            key = _unexpanded(graph, indices), *bounds
            is_wanted = target_of(indices.device).is_cpu and (labels_too or check is not _LABELS)
            if is_wanted and key not in seen and _comes_from_data(graph, indices):
                seen.add(key)
                # Checked first, the codes of every quantised weight would be unpacked at once.
                is_early = _needs_only_integers(graph, indices) and not _is_unpacked(graph, indices)
                place = first if is_early else replacements.setdefault(op, [op])
                place.insert(len(place) - (place is not first), Op(check, key, {}, (), origin=op.origin))
    if not seen:
        return graph
    constants = [op for op in graph.ops if isinstance(op.target, Constant)]
    return ordered(graph.but(ops=[*first, *graph.replacing(replacements).ops]), constants)


def _ranges(op: Op) -> Iterator[tuple[Any, ...]]:
    """For each tensor of indices that `op` takes: its check, and that check's arguments."""
    named = op.named
    if op.is_ordered:
        return
    if op.name == "checked_labels":
        yield _LABELS, named["labels"], 0, named["classes"], named["ignore_index"]
    elif op.name == "embedding":
        yield InRange(IndexError), named["indices"], 0, named["weight"].shape[0]
    elif op.name in _ALONG_A_DIMENSION and named["self"].rank:
        yield InRange(_ALONG_A_DIMENSION[op.name]), named["index"], 0, named["self"].shape[named["dim"]]
    elif op.name in ("index", "index_put") and all(x is None or x.dtype.itemsize > 1 for x in named["indices"]):
        for indices, size in zip(named["indices"], named["self"].shape, strict=False):
            yield from [(InRange(IndexError), indices, -size, size)] if indices is not None else []


def _unexpanded(graph: Graph, indices: Value) -> Value:
    while (op := graph.producer.get(indices)) and op.name in ("expand", "unsqueeze", "view"):
        indices = op.args[0]
    return indices


def _comes_from_data(graph: Graph, indices: Value) -> bool:
    """Whether `indices` could be out of range. Inputs, draws and casts of floats could; results of `topk` could not."""
    pending, seen = [indices], {indices}
    while pending:
        op = graph.producer.get(pending.pop())
        if op is None or op.is_ordered or isinstance(op.target, Constant):
            return True
        if any(value.is_floating for value in op.operands):
            if op.target in CASTS:
                return True
        elif op.name != "checked_labels":
            pending += (value for value in op.operands if value.dtype is not torch.bool and value not in seen)
            seen.update(op.operands)
    return False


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
