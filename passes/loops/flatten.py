"""Merges a tensor's tiled dimensions into one dimension of rows, and back. Both are views if the strides allow."""

from __future__ import annotations

from dataclasses import astuple

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Value
from lowtide.passes.loops.tiling import Tiling


def into_rows(builder: Builder, value: Value, tiling: Tiling) -> Value:
    """If that takes a copy, what was broadcast along another dimension stays so."""
    front, rank = tuple(range(len(tiling.dims))), len(tiling.shape)
    repeated = {dim for dim, stride in enumerate(value.stride, rank - value.rank) if stride == 0} - set(tiling.dims)

    def merge(tensor: Tensor, shape: list[int], window: list[int] | None, extent: int) -> Tensor:
        tensor = tensor.expand(shape)
        for dim in repeated:
            tensor = tensor.narrow(dim, 0, 1)
        tensor = tensor.movedim(tiling.dims, front)
        rest = tensor.shape[len(front) :]
        if window:  # fill the missing rows from their neighbours, so that they hold valid labels and indices
            outer, length, inner, start, size = window
            nearest = (torch.arange(length, device=tensor.device) - start).clamp(0, size - 1)
            tensor = tensor.reshape(outer, size, inner, *rest).index_select(1, nearest)
        tensor = tensor.reshape(*[1] * front[-1], extent, *rest).movedim(front, tiling.dims)
        return tensor.expand([shape[dim] if dim in repeated else -1 for dim in range(rank)]) if repeated else tensor

    if tiling.is_plain_for(value):
        return value
    window = tiling.window and astuple(tiling.window)
    return builder.trace_once(
        ("into", tiling), value, merge, tiling.shape, window, tiling.with_rows(tiling.extent)[tiling.dim]
    )


def out_of_rows(builder: Builder, value: Value, tiling: Tiling) -> Value:
    front = tuple(range(len(tiling.dims)))

    def unmerge(tensor: Tensor, sizes: list[int], window: list[int] | None) -> Tensor:
        tensor = tensor.movedim(tiling.dims, front)
        rest = tensor.shape[len(front) :]
        if window:
            outer, length, inner, start, size = window
            tensor = tensor.reshape(outer, length, inner, *rest).narrow(1, start, size)
        return tensor.reshape(*sizes, *rest).movedim(front, tiling.dims)

    if tiling.is_plain_for(value):
        return value
    sizes = [tiling.shape[dim] for dim in tiling.dims]
    return builder.trace_once(("out", tiling), value, unmerge, sizes, tiling.window and astuple(tiling.window))
