"""Slices of a tiled dimension, as with shifted labels. The loop runs over all rows, and ignores those sliced off."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import sympy
import torch
from torch import Tensor

from lowtide.compat.size_functions import Max, PythonMod
from lowtide.graph.ir import Op, Value
from lowtide.graph.sizes import Size, normal, product
from lowtide.passes.loops.tiling import Placement, Tiling, Window

if TYPE_CHECKING:
    from lowtide.passes.loops.body import Body

aten = torch.ops.aten


def place_slice(op: Op, index: int, tiling: Tiling) -> Placement | None:
    if op.target not in (aten.slice.Tensor, aten.slice_scatter.default) or tiling.inner != 1:
        return None
    whole, part = op.args[0], op.result if op.target is aten.slice.Tensor else op.args[1]
    dim, start = op.named["dim"] % whole.rank, op.named["start"] or 0
    if op.named["step"] != 1 or isinstance(start, Value) or dim not in tiling.dims or part.shape[dim] in (0, 1):
        return None
    length, size = whole.shape[dim], part.shape[dim]
    at = tiling.dims.index(dim)
    outer, inner = (product(whole.shape[d] for d in dims) for dims in (tiling.dims[:at], tiling.dims[at + 1 :]))
    window = None if size == length else Window(outer, length, inner, _position(start, length), size)
    if tiling.window != (window if index == 1 else None):
        return None
    wide, narrow = Tiling(whole.shape, tiling.dims), Tiling(part.shape, tiling.dims, window)
    if op.target is aten.slice.Tensor:
        return Placement((wide,), (narrow,), lambda body, op, shards: shards[0])

    def merge(body: Body, op: Op, shards: Sequence[Value]) -> Value:
        return body.builder.trace(torch.where, body.kept_rows(narrow), shards[1], shards[0]) if window else shards[1]

    return Placement((wide, narrow), (wide,), merge)


def _position(start: Size, length: Size) -> Size:
    """Where a slice that is not empty begins. A negative start counts from the end, and stops at 0."""
    if sympy.sympify(start).is_nonnegative:
        return start
    return normal(PythonMod(Max(start, -length), length))


def kept_rows(window: Sequence[int], device: torch.device) -> Tensor:
    outer, length, inner, start, size = window
    position = torch.arange(length, device=device).view(1, length, 1)
    return ((position >= start) & (position < start + size)).expand(outer, length, inner).reshape(-1)
