"""Merges a tensor's split dimensions into one dimension of rows, and back. Both are views if the strides allow."""

from __future__ import annotations

from dataclasses import astuple

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Value
from lowtide.passes.loops.tiling import Split


def into_rows(builder: Builder, value: Value, split: Split) -> Value:
    """If that takes a copy, what was broadcast along another dimension stays so."""
    front, rank = tuple(range(len(split.dims))), len(split.shape)
    repeated = {dim for dim, stride in enumerate(value.stride, rank - value.rank) if stride == 0} - set(split.dims)

    def merge(tensor: Tensor, shape: list[int], window: list[int] | None, extent: int) -> Tensor:
        tensor = tensor.expand(shape)
        for dim in repeated:
            tensor = tensor.narrow(dim, 0, 1)
        tensor = tensor.movedim(split.dims, front)
        rest = tensor.shape[len(front) :]
        if window:  # fill the missing rows from their neighbours, so that they hold valid labels and indices
            outer, length, inner, start, size = window
            nearest = (torch.arange(length, device=tensor.device) - start).clamp(0, size - 1)
            tensor = tensor.reshape(outer, size, inner, *rest).index_select(1, nearest)
        tensor = tensor.reshape(*[1] * front[-1], extent, *rest).movedim(front, split.dims)
        return tensor.expand([shape[dim] if dim in repeated else -1 for dim in range(rank)]) if repeated else tensor

    if _is_in_rows(value, split):
        return value
    window = split.window and astuple(split.window)
    return builder.trace_once(
        ("into", split), value, merge, split.shape, window, split.with_rows(split.extent)[split.dim]
    )


def out_of_rows(builder: Builder, value: Value, split: Split) -> Value:
    front = tuple(range(len(split.dims)))

    def unmerge(tensor: Tensor, sizes: list[int], window: list[int] | None) -> Tensor:
        tensor = tensor.movedim(split.dims, front)
        rest = tensor.shape[len(front) :]
        if window:
            outer, length, inner, start, size = window
            tensor = tensor.reshape(outer, length, inner, *rest).narrow(1, start, size)
        return tensor.reshape(*sizes, *rest).movedim(front, split.dims)

    if _is_in_rows(value, split):
        return value
    sizes = [split.shape[dim] for dim in split.dims]
    return builder.trace_once(("out", split), value, unmerge, sizes, split.window and astuple(split.window))


def _is_in_rows(value: Value, split: Split) -> bool:
    return value.shape == split.shape and len(split.dims) == 1 and not split.window
