"""Attention reads keys and values that several heads share where they lie, and sums their gradients itself.

    attention(q, k.repeat_interleave(n, 1), v.repeat_interleave(n, 1))  =  attention(q, k, v, enable_gqa=True)

transformers makes those copies whenever it has a mask, and when it is traced it always has one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, RESHAPES, is_low_precision
from lowtide.graph.ops import Family, info
from lowtide.graph.ops.arguments import reduced_dims
from lowtide.graph.simplify import escaping, simplified
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.stages import register_pass
from lowtide.target.devices import target_of

aten = torch.ops.aten

# The copies of a head lie along this dimension of (batch, heads, copies, length, width).
_COPIES = 2


@register_pass
def shared_heads(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    graph = candidate.graph
    replacements: dict[Op, list[Op]] = {}
    sites = []
    for op in filter(_can_share, graph.ops):
        key, value = (_before_copies(graph, op.named[name]) for name in ("key", "value"))
        if key and value and key.shape[1] == value.shape[1] and (found := _sharing(graph, op, key, value, context)):
            replacements |= found
            sites.append((f"attention reads {key.shape[1]} heads of keys and values without copying them", op.origin))
    if sites and not any(info(op).reads_storage for op in graph.ops):
        yield Proposal(simplified(graph.replacing(replacements)), [summary("shared_heads", sites)])


def _can_share(op: Op) -> bool:
    """Of the fused kernels, the memory-efficient one needs a key for each head. A CPU's rounds a 16-bit sum at each."""
    is_fused = info(op).family is Family.ATTENTION and info(op).split is not None
    if not is_fused or "efficient" in op.name or op.is_random or op.named["query"].rank != 4:
        return False
    return not (target_of(op.result.device).is_cpu and is_low_precision(op.named["key"]))


def _before_copies(graph: Graph, repeated: Value) -> Value | None:
    """The tensor of five dimensions whose heads `repeated` has several times each."""
    maker = graph.producer.get(repeated)
    chain = [maker.args[0] if maker and _only_casts(maker) else repeated]
    for targets in (RESHAPES, {aten.clone.default}, {aten.expand.default}):
        op = graph.producer.get(chain[-1])
        if op is None or op.target not in targets:
            return None
        chain.append(op.args[0])
    copied, source = chain[-2:]
    if source.rank != 5 or source.stride[-1] != 1 or not graph.written.isdisjoint(map(graph.root, chain)):
        return None
    if graph.root(source) in graph.inputs:  # eager saves only the copies, so the caller may change it
        return None
    batch, heads, _, *rest = source.shape
    copies = copied.shape[_COPIES]
    is_by_heads = copied.shape == (batch, heads, copies, *rest) and repeated.shape == (batch, heads * copies, *rest)
    return source if is_by_heads and source.shape[_COPIES] == 1 else None


def _sharing(graph: Graph, op: Op, key: Value, value: Value, context: Context) -> dict[Op, list[Op]] | None:
    builder = context.builder(op.origin)
    dtype = op.named["key"].dtype
    key, value = (builder.trace(_as_operand, each, dtype) for each in (key, value))
    shared = op.with_arguments(key=key, value=value)
    if not op.name.endswith("backward"):
        return {op: [*(each.but(checkpointed=op.checkpointed) for each in builder.ops), shared]}
    sums = {x: _sum_over_copies(graph, x, key) for x in op.results[1:3] if x and graph.users[x]}
    if not all(sums.values()) or not set(escaping(graph)).isdisjoint(op.results[1:3]):
        return None
    of_query, *smaller = builder.trace(_called, shared.target, shared.args, dict(shared.kwargs))
    replacements = {}
    for gradient, total in zip(op.results[1:3], smaller, strict=True):
        if summing := gradient and sums.get(gradient):
            replacements[summing] = _defining(summing.result, total, context.builder(summing.origin))
    if op.results[0]:
        builder.define(op.results[0], of_query)
    return replacements | {op: builder.ops}


def _sum_over_copies(graph: Graph, gradient: Value, key: Value) -> Op | None:
    """The op that sums each head's copies, if that is all that happens to `gradient`."""
    value, visible = gradient, escaping(graph)
    while len(graph.users[value]) == 1 and value not in visible:
        (op,) = graph.users[value]
        if op.name == "sum" and value.rank == 5:
            is_by_heads = value.shape[:2] == key.shape[:2] and value.shape[3:] == gradient.shape[2:]
            return op if is_by_heads and set(reduced_dims(op)) == {_COPIES} else None
        if op.target not in RESHAPES and not _only_casts(op):
            break
        value = op.result
    return None


def _only_casts(op: Op) -> bool:
    """As autocast does, after the copies are made."""
    return op.target in CASTS and op.result.is_floating and op.result.device == op.args[0].device


def _as_operand(heads: Tensor, dtype: torch.dtype) -> Tensor:
    return heads.squeeze(_COPIES).to(dtype)


def _defining(old: Value, total: Value, builder: Builder) -> list[Op]:
    builder.define(old, builder.trace(_as_gradient, total, old.rank, old.dtype))
    return builder.ops


def _as_gradient(total: Tensor, rank: int, dtype: torch.dtype) -> Tensor:
    return (total.unsqueeze(_COPIES) if rank == 5 else total).to(dtype)


def _called(target: Any, args: Any, kwargs: Any) -> Any:
    return target(*args, **kwargs)
