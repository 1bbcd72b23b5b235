"""Removing what is dead, repeated or does nothing."""

from __future__ import annotations

from typing import Any

import torch

from lowtide.compat.schemas import OpOverload
from lowtide.graph.intrinsics import CUT, OnDemand, is_fence
from lowtide.graph.ir import Graph, Op, Value, call, leaves, substitute
from lowtide.graph.layers.ports import Pick
from lowtide.graph.ops import info
from lowtide.graph.sizes import dense_strides

aten = torch.ops.aten

_IDENTITIES = {aten.alias.default, aten.detach.default}
_IDENTITIES_AT_SAME_SHAPE = {aten.view.default, aten._unsafe_view.default, aten.expand.default}
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None, "new_zeros": 0, "new_ones": 1, "new_full": None}
# Autograd makes one of these for the gradient of each assignment to a slice.
_BLANKS = ("new_empty_strided",)


def without_dead_code(graph: Graph) -> Graph:
    live = set(graph.returned)
    live_roots = set(map(graph.root, live))
    kept: list[Op] = []
    for op in reversed(graph.ops):
        needed = op.is_ordered or is_fence(op) or any(value in live for value in op.values)
        if needed or (op.writes and (writes_for_the_caller(graph, op) or live_roots & set(map(graph.root, op.writes)))):
            kept.append(op)
            live.update(op.operands)
            live_roots.update(map(graph.root, op.operands))
    return graph if len(kept) == len(graph.ops) else graph.but(ops=reversed(kept))


def writes_for_the_caller(graph: Graph, op: Op) -> bool:
    """Whether it writes to an input, also one that a folded body picks for its layer."""
    makers = (graph.producer.get(graph.root(value)) for value in op.writes)
    return any(maker is None or isinstance(maker.target, Pick) for maker in makers)


def simplified(graph: Graph) -> Graph:
    """Drop identities and merge equal calls, except where the user could tell by aliasing."""
    graph = without_dead_code(_without_copies(graph))
    visible = set(escaping(graph))
    visible_roots = set(map(graph.root, visible))
    renamed: dict[Value, Value] = {}
    seen: dict[Any, Op] = {}
    kept = []
    for original in graph.ops:
        op = _without_running_statistics(_without_template(original.reading(renamed)))
        if _is_identity(op) and op.result not in visible:
            renamed[op.result] = op.args[0]
            continue
        if op.writes:
            seen.clear()
        elif _is_pure(op) and not any(value in visible or value in graph.written for value in op.values):
            key = op.target, op.checkpointed, _fingerprint(op.args), tuple(op.kwargs), _fingerprint(op.kwargs)
            # A folded body cannot share a result with what is around it.
            bodies = (any(value in stack.counterparts for value in op.values) for stack in graph.stacks)
            twin = seen.setdefault((*key, *bodies), op)
            if twin is not op and not any(value in visible_roots for value in op.values):
                renamed.update(zip(op.values, twin.values, strict=True))
                continue
        kept.append(op)
    return without_dead_code(graph.but(ops=kept, outputs=substitute(graph.outputs, renamed)))


def escaping(graph: Graph) -> list[Value]:
    """The values that the caller receives, from forward or from backward, and those that an output on demand holds."""
    holders = [op for op in graph.ops if op.target is CUT or isinstance(op.target, OnDemand)]
    return [*(value for op in holders for value in op.operands), *graph.returned]


def _without_copies(graph: Graph) -> Graph:
    """A traced `backward()` copies every gradient into a tensor of the same layout, to be sure of owning it."""
    if any(op.target is CUT for op in graph.ops):
        return graph  # the caller may change an input or an output between forward and backward
    visible, aliases = set(map(graph.root, escaping(graph))), {}
    owners: dict[Value, Value] = {}
    for op in (op for op in graph.ops if op.target in (aten.copy.default, aten.clone.default) and not op.interpreted):
        source, copy = op.args[op.target is aten.copy.default], op.result
        if not isinstance(source, Value) or (source.shape, source.dtype, source.device) != (
            copy.shape,
            copy.dtype,
            copy.device,
        ):
            continue
        root = owners.get(graph.root(source), graph.root(source))
        if not source.has_strides(copy.stride) or root in graph.written or copy in graph.written:
            continue
        if copy in visible:
            maker = graph.producer.get(root)
            if root in visible or maker is None or not isinstance(maker.target, OpOverload) or root.numel != copy.numel:
                continue
            visible.add(root)
        owners[copy] = root
        aliases[op] = [call(aten.alias.default, source, result=copy)]
    return graph.replacing(aliases) if aliases else graph


def _without_template(op: Op) -> Op:
    """`ones_like(loss)` does not need the loss, and nothing should wait for it on that account."""
    if op.name not in (*_FILLS, *_BLANKS) or not isinstance(op.target, OpOverload):
        return op
    result, fill = op.result, op.named.get("fill_value", _FILLS.get(op.name))
    if isinstance(fill, Value) or not result.has_strides(dense_strides(result.shape)):
        return op
    options = {"dtype": result.dtype, "device": result.device}
    if op.name in _BLANKS:
        return op.but(target=aten.empty.memory_format, args=(list(result.shape),), kwargs=options)
    return op.but(target=aten.full.default, args=(list(result.shape), fill), kwargs=options)


def _without_running_statistics(op: Op) -> Op:
    """In training, BatchNorm's backward is given them as the last forward left them, and does not read them."""
    if op.target is aten.native_batch_norm_backward.default and op.named["train"]:
        return op.with_arguments(running_mean=None, running_var=None)
    return op


def _is_identity(op: Op) -> bool:
    if op.target is aten.permute.default:
        return list(op.args[1]) == list(range(op.result.rank))
    return op.target in _IDENTITIES or (op.target in _IDENTITIES_AT_SAME_SHAPE and op.args[0].shape == op.result.shape)


def _is_pure(op: Op) -> bool:
    return isinstance(op.target, OpOverload) and not op.is_ordered and not info(op).uninitialised


def _fingerprint(nest: Any) -> tuple[Any, ...]:
    # By their text, since 1, 1.0 and True are equal but promote differently, and so are 0.0 and -0.0.
    return repr(nest), *(leaf for leaf in leaves(nest) if isinstance(leaf, Value))
