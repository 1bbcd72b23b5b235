"""A trial of a graph's ops on tensors of a few elements, before the graph's first call can change anything.

Tracing runs on fake tensors, which take any type. A real kernel may not, and would fail in the middle of a step.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from lowtide.compat.generators import with_generator
from lowtide.compat.schemas import OpOverload
from lowtide.execute.draws import Draw
from lowtide.execute.intrinsics import add_product, random_state
from lowtide.graph.intrinsics import ADD_PRODUCT, Loop, OnDemand, Replay
from lowtide.graph.ir import Graph, Op, Value, leaves
from lowtide.graph.kinds import is_inlinable, is_product, is_reduction
from lowtide.graph.sizes import is_symbolic
from lowtide.graph.trials import LONGEST, attempt, tiny_tensor

_META = torch.device("meta")
_passed: set[Hashable] = set()


def check_added_ops(graph: Graph, original: Graph) -> None:
    """Raise what the first op that a pass added and that cannot run would raise."""
    known = {_kind(op) for op in original.ops}
    _check(op for op in _calls(graph) if _kind(op) not in known)


def check_traced_ops(graph: Graph) -> None:
    """The same for the simple ops of a traced graph, which are what decompositions add to the user's."""
    _check(op for op in graph.ops if is_inlinable(op) or is_reduction(op) or is_product(op))


def _calls(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        if isinstance(op.target, (Loop, OnDemand)):
            yield from _calls(op.target.body)
        else:
            yield op


def _check(ops: Iterable[Op]) -> None:
    for op in ops:
        if not op.is_view and (kind := (_kind(op), torch.are_deterministic_algorithms_enabled())) not in _passed:
            _try(op)
            _passed.add(kind)


def _kind(op: Op) -> Hashable:
    """What a kernel is chosen by."""
    target = (Replay, op.target.draw) if isinstance(op.target, Replay) else op.target
    tensors = [leaf for leaf in leaves((op.args, op.kwargs, op.values)) if isinstance(leaf, Value)]
    return target, *((value.dtype, value.device, value.rank) for value in tensors)


def _try(op: Op) -> None:
    """The small sizes and the made-up contents may be wrong for the op. An error counts if its types are to blame."""
    if (call := _as_call(op)) is None:
        return
    # A kernel may trust sizes that the meta kernel checks.
    if op.target is call and _error_of(call, op, lambda leaf: _META if isinstance(leaf, torch.device) else leaf):
        return
    error = _error_of(call, op, lambda leaf: leaf)
    if error and (isinstance(error, NotImplementedError) or not _error_of(call, op, _commonest)):
        raise error


def _as_call(op: Op) -> Callable[..., Any] | None:
    """None for an op with effects, which is the user's own."""
    target = op.target
    if not all(value.dtype for value in (*op.operands, *op.values)):
        return None
    if isinstance(target, Replay) and with_generator(target.draw, target.device):
        replay = Draw(target.draw, target.device).replay
        return lambda _, *args, **kwargs: replay(random_state(target.device), *args, **kwargs)
    if target is ADD_PRODUCT:
        return add_product
    is_torchs = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
    return target if is_torchs and not op.is_ordered else None


def _commonest(leaf: Any) -> Any:
    """The device and the types that every op has a kernel for."""
    if isinstance(leaf, torch.dtype) and leaf is not torch.bool and not leaf.is_complex:
        return torch.float32 if leaf.is_floating_point else torch.int64
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


def _error_of(call: Callable[..., Any], op: Op, change: Callable[[Any], Any]) -> Exception | None:
    """Call it on zeros, with every length cut short and with `change` applied to every type and device."""

    def small(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return tiny_tensor(list(map(small, leaf.shape)), change(leaf.dtype), change(leaf.device))
        if is_symbolic(leaf):
            return LONGEST if leaf.is_integer else float(LONGEST)
        return max(-LONGEST, min(leaf, LONGEST)) if type(leaf) is int else change(leaf)

    result = attempt(call, op.args, op.kwargs, small)
    return result if isinstance(result, Exception) else None
