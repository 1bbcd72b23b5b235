"""Attention under a mask that hides exactly the later keys runs the causal kernel, and the mask is never made.

When it is traced, transformers builds such a mask, of the length squared, where eager asks for the causal kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import sympy

from lowtide.graph.attention import mask_name
from lowtide.graph.cached import remembered
from lowtide.graph.elements import Elements, UnknownError
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.sizes import same_size
from lowtide.proposals import Candidate, Context, Proposal
from lowtide.rewrites.flash import flash_for, suits_flash
from lowtide.rewrites.sites import Replacement, everywhere
from lowtide.stages import register_pass

# float16's lowest number. torch itself gives cuDNN this for a key that a boolean mask hides.
_HIDDEN = -65504


@register_pass
def causal(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Flash attention takes no mask, so a slower kernel was traced. That one stays if flash needs more memory."""
    if any(suits_flash(op) for op in candidate.graph.ops if mask_name(op)):
        yield from everywhere("causal", _as_flash)(candidate, context)
    yield from everywhere("causal", _without_mask)(candidate, context)


def _as_flash(graph: Graph, op: Op, context: Context) -> Replacement | None:
    found = _without_mask(graph, op, context)
    return replace(found, ops=flash_for(found.ops[0], context)) if found and suits_flash(op) else found


def _without_mask(graph: Graph, op: Op, context: Context) -> Replacement | None:
    if (name := mask_name(op)) is None or not has_causal_mask(graph, op):
        return None
    mask = graph.base(op.named[name]).describe(graph.sizes)
    detail = f"attention runs the causal kernel, without its mask of {mask}"
    return Replacement([op.with_arguments(**{name: None, "is_causal": True})], detail)


def has_causal_mask(graph: Graph, op: Op) -> bool:
    if (name := mask_name(op)) is None:
        return False
    mask, known = op.named[name], _causal_masks(graph)
    # A mask that is broadcast over the queries or the keys looks causal on its one row or column.
    lengths = op.named["key"].shape[-2], *mask.shape[-2:]
    if mask.rank < 2 or not all(same_size(op.named["query"].shape[-2], length) for length in lengths):
        return False
    if mask not in known:
        known[mask] = _is_causal(graph, mask)
    return known[mask]


@remembered
def _causal_masks(_: Graph) -> dict[Value, bool]:
    return {}


def _is_causal(graph: Graph, mask: Value) -> bool:
    *others, first, gap = sympy.symbols(f"i:{mask.rank}", integer=True, nonnegative=True, cls=sympy.Dummy)
    limits = {symbol: size - 1 for symbol, size in zip((*others, first, gap), mask.shape, strict=True)}
    elements = Elements(graph, limits)
    try:
        earlier, later = (
            elements.at(mask, (*others, *pair)) for pair in ((first + gap, first), (first, first + gap + 1))
        )
    except UnknownError:
        return False
    return bool(earlier.is_zero and later.is_number and later <= _HIDDEN)
