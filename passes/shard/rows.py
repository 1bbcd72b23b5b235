"""Merges a tensor's split dimensions into one dimension of rows, and back. Both are views if the strides allow."""

from __future__ import annotations

from dataclasses import astuple

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Value
from lowtide.passes.shard.split import Split


def into_rows(builder: Builder, value: Value, split: Split) -> Value:
    front = tuple(range(len(split.dims)))

    def merge(tensor: Tensor, shape: list[int], window: list[int] | None, extent: int) -> Tensor:
        tensor = tensor.expand(shape).movedim(split.dims, front)
        rest = tensor.shape[len(front) :]
        if window:  # fill the missing rows from their neighbours, so that they hold valid labels and indices
            outer, length, inner, start, size = window
            nearest = (torch.arange(length, device=tensor.device) - start).clamp(0, size - 1)
            tensor = tensor.reshape(outer, size, inner, *rest).index_select(1, nearest)
        return tensor.reshape(*[1] * front[-1], extent, *rest).movedim(front, split.dims)

    if _is_in_rows(value, split):
        return value
    window = split.window and astuple(split.window)
    return builder.trace_once(("into", split), value, merge, split.shape, window, split.extent)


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
