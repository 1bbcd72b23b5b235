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
    if tiling.is_plain_for(value):
        return value
    strides = enumerate(value.stride, len(tiling.shape) - value.rank)
    repeated = [dim for dim, stride in strides if stride == 0 and dim not in tiling.dims]
    window, extent = tiling.window and astuple(tiling.window), tiling.with_rows(tiling.extent)[tiling.dim]
    return builder.trace(_merged, value, tiling.shape, tiling.dims, repeated, window, extent)


def out_of_rows(builder: Builder, value: Value, tiling: Tiling) -> Value:
    if tiling.is_plain_for(value):
        return value
    sizes = [tiling.shape[dim] for dim in tiling.dims]
    return builder.trace(_unmerged, value, tiling.dims, sizes, tiling.window and astuple(tiling.window))


def _merged(
    tensor: Tensor, shape: list[int], dims: list[int], repeated: list[int], window: list[int] | None, extent: int
) -> Tensor:
    front, tensor = list(range(len(dims))), tensor.expand(shape)
    for dim in repeated:
        tensor = tensor.narrow(dim, 0, 1)
    tensor = tensor.movedim(dims, front)
    rest = tensor.shape[len(front) :]
    if window:  # fill the missing rows from their neighbours, so that they hold valid labels and indices
        outer, length, inner, start, size = window
        nearest = (torch.arange(length, device=tensor.device) - start).clamp(0, size - 1)
        tensor = tensor.reshape(outer, size, inner, *rest).index_select(1, nearest)
    tensor = tensor.reshape(*[1] * front[-1], extent, *rest).movedim(front, dims)
    return tensor.expand([size if dim in repeated else -1 for dim, size in enumerate(shape)]) if repeated else tensor


def _unmerged(tensor: Tensor, dims: list[int], sizes: list[int], window: list[int] | None) -> Tensor:
    front = list(range(len(dims)))
    tensor = tensor.movedim(dims, front)
    rest = tensor.shape[len(front) :]
    if window:
        outer, length, inner, start, size = window
        tensor = tensor.reshape(outer, length, inner, *rest).narrow(1, start, size)
    return tensor.reshape(*sizes, *rest).movedim(front, dims)
