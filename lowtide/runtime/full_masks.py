"""Padding masks that hide nothing. Eager looks at such a mask, drops it and runs the causal kernel. A trace cannot."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dataless import has_data
from lowtide.graph.attention import mask_name
from lowtide.graph.ir import Graph, Value, call
from lowtide.graph.sizes import dense_strides
from lowtide.rewrites.causal import has_causal_mask


def padding_masks(graph: Graph) -> frozenset[int]:
    """The positions of the inputs that, if they are all ones, make an attention's mask causal."""
    masked = {op.named[name]: op for op in graph.ops if (name := mask_name(op))}
    read = {value for op in graph.ancestors(masked) for value in op.operands}
    found = frozenset(at for at, value in enumerate(graph.inputs) if value in read and _may_be_padding(graph, value))
    if not found:
        return found
    filled = with_ones(graph, found)
    gains = (has_causal_mask(filled, op) and not has_causal_mask(graph, op) for op in masked.values())
    return found if any(gains) else frozenset()


def are_all_ones(inputs: Sequence[Any], positions: Collection[int]) -> bool:
    return all(can_be_read(inputs[at]) and bool(inputs[at].cpu().eq(1).all()) for at in positions)


def can_be_read(mask: Tensor) -> bool:
    return has_data(mask) and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def with_ones(graph: Graph, positions: Collection[int]) -> Graph:
    """The graph makes those inputs' values itself. It still takes them, so its callers need not know."""
    masks = [graph.inputs[at] for at in positions]
    made = [
        call(torch.ops.aten.full.default, list(x.shape), 1, dtype=x.dtype, device=x.device, result=x) for x in masks
    ]
    inputs = [value.like() if value in masks else value for value in graph.inputs]
    return graph.but(inputs=inputs, ops=[*made, *graph.ops]) if masks else graph


def _may_be_padding(graph: Graph, value: Value) -> bool:
    """It has an element for each token, and nobody can tell it from a copy."""
    is_small = value.dtype is not None and value.rank == 2 and not value.is_floating
    is_small = is_small and value.has_strides(dense_strides(value.shape))
    handed_out = {graph.root(each) for op in graph.ops if op.is_ordered for each in op.operands}
    return is_small and value not in {*graph.written, *handed_out, *map(graph.root, graph.returned)}
