"""Frees random draws from the activations that they are applied to, so that they can run before a loop.

Each is still drawn whole and in eager's order, so it has eager's numbers. A mask then waits as bits.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from lowtide.compat.generators import BERNOULLI_LIKE
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import Replay
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.sizes import dense_strides, evaluate, same_size
from lowtide.proposals import Context
from lowtide.target.devices import target_of

aten = torch.ops.aten

_BITS = 8
# These read only the type of their first operand.
_MASKS = (aten.bernoulli.p, BERNOULLI_LIKE)
_NOISE = (aten.rand_like.default, aten.randn_like.default, aten.uniform.default, aten.normal_functional.default)


def _packed(mask: Tensor) -> Tensor:
    """Eight elements along the last dimension in each byte."""
    packed = _packed_like(mask).zero_()
    for bit in range(_BITS):
        every_eighth = mask[..., bit::_BITS]
        packed[..., : every_eighth.size(-1)].add_(every_eighth.bool().view(torch.uint8), alpha=1 << bit)
    return packed


def _packed_like(mask: Tensor) -> Tensor:
    return mask.new_empty((*mask.shape[:-1], (mask.size(-1) + _BITS - 1) // _BITS), dtype=torch.uint8)


# It has no split rule, so a loop reads its result and does not repeat it.
_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("packed_bits(Tensor mask) -> Tensor")
_library.impl("packed_bits", _packed, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::packed_bits", _packed_like, lib=_library)


def with_free_draws(graph: Graph, context: Context) -> Graph:
    return with_these_freed(graph, [op for op in graph.ops if op.is_random], context)


def with_free_replays(graph: Graph, context: Context) -> Graph:
    """The same for the draws that backward repeats."""
    return with_these_freed(graph, [op for op in graph.ops if isinstance(op.target, Replay)], context)


def with_these_freed(graph: Graph, ops: Collection[Op], context: Context) -> Graph:
    """Those of `ops` that are no draws, or are free already, stay as they are."""
    draws = {op: op.but(target=op.target.draw, args=op.args[1:]) if isinstance(op.target, Replay) else op for op in ops}
    known = {op: draw for op, draw in draws.items() if _is_dropout(draw) or draw.target in (*_MASKS, *_NOISE)}
    freed = {op: draw for op, draw in known.items() if _suits_a_blank(graph, op, draw) and not _is_free(graph, draw)}
    replacements = {op: _freed(op, draw, context.builder(op.origin)) for op, draw in freed.items()}
    return graph.replacing(replacements) if replacements else graph


def _suits_a_blank(graph: Graph, op: Op, draw: Op) -> bool:
    """Whether a new tensor with its operand's strides gets the same numbers.

    A GPU's dropout takes another kernel for a misaligned operand, which an input or a slice may be. A replay knows the
    alignment that forward had.
    """
    source = draw.args[0]
    if not source.is_dense(graph.sizes):
        return False
    if target_of(source.device).is_cpu or not _is_dropout(draw) or isinstance(op.target, Replay):
        return True
    return graph.root(source) in graph.producer and same_size(source.numel, graph.root(source).numel)


def _is_free(graph: Graph, draw: Op) -> bool:
    maker = graph.producer.get(draw.args[0])
    return maker is not None and maker.target is aten.empty_strided.default


def _is_dropout(op: Op) -> bool:
    return op.target is aten.native_dropout.default and op.named["train"] is not False and 0 < op.named["p"] < 1


def _freed(op: Op, draw: Op, builder: Builder) -> list[Op]:
    source, drawn, sizes = draw.args[0], op.values[-1], builder.scope.sizes
    # A CPU draws dropout's mask as it draws any booleans, so there the draw needs no activation beside it.
    is_mask_alone = (
        _is_dropout(draw) and target_of(source.device).is_cpu and source.has_strides(dense_strides(source.shape))
    )
    like = source.like(dtype=torch.bool) if is_mask_alone else source.like()
    layout, options = (list(source.shape), list(source.stride)), {"dtype": like.dtype, "device": source.device}
    blank = builder.emit(aten.empty_strided.default, *layout, **options, result=like)
    is_packed = draw.target not in _NOISE and drawn.rank > 1 and evaluate(drawn.shape[-1], sizes) >= _BITS
    results = tuple(x if x is drawn and not is_packed else x and x.like() for x in op.results)
    freed = op.reading({source: blank}).but(results=results)
    builder.ops.append(_for_the_mask(freed, blank, 1 - draw.named["p"]) if is_mask_alone else freed)
    if is_packed:
        builder.define(drawn, builder.trace(_through_bits, builder.ops[-1].values[-1]))
    if _is_dropout(draw):
        builder.define(op.result, builder.trace(_dropped, source, drawn, 1 / (1 - draw.named["p"])))
    return builder.ops


def _for_the_mask(dropout: Op, blank: Value, kept: float) -> Op:
    mask = dropout.but(
        target=aten.bernoulli.p, args=(blank, kept), kwargs={}, results=dropout.results[-1:], unpacks=False
    )
    if not isinstance(dropout.target, Replay):
        return mask
    return mask.but(target=replace(dropout.target, draw=mask.target), args=(dropout.args[0], *mask.args))


def _through_bits(mask: Tensor) -> Tensor:
    packed = torch.ops.lowtide.packed_bits(mask)
    bits = (packed.unsqueeze(-1) >> torch.arange(_BITS, dtype=torch.uint8, device=mask.device)) & 1
    return (bits.flatten(-2)[..., : mask.size(-1)] != 0).to(mask.dtype)


def _dropped(source: Tensor, mask: Tensor, scale: float) -> Tensor:
    return source * mask * scale
