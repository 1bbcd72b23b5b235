"""What a CPU's convolution and attention kernels take beyond their results. tests/test_scratch.py measures them."""

from __future__ import annotations

import math

import torch

from lowtide.compat.convolutions import DIRECT, is_unfolded
from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_low_precision
from lowtide.graph.sizes import Sizes, concrete
from lowtide.target.scratch.copies import convolution_copies, has_channels_last, unless_heads_are_inner

_LANES = 16  # oneDNN rounds channels up to a vector's width
_TABLES = 8 << 10  # per thread


def convolution_bytes(op: Op, sizes: Sizes) -> int:
    """An upper bound, because oneDNN picks different kernels on different CPUs."""
    named = op.named
    source, weight, output = named["input"], named["weight"], named.get("grad_output", op.result)
    last, copies = has_channels_last(op), convolution_copies(op, sizes)
    batch, channels, *_ = concrete(source.shape, sizes)
    filters, is_direct = concrete(weight.shape, sizes), op.target in DIRECT.values()
    is_small = is_unfolded(concrete(source.shape, sizes), filters, named["groups"])
    if (is_small and not is_direct) or source.dtype is torch.float64:  # every window of the batch is written out
        positions = math.prod(concrete((source if named["transposed"] else output).shape[2:], sizes))
        return copies + batch * math.prod(filters[1:]) * positions * source.dtype.itemsize

    groups = 1 if channels == named["groups"] else named["groups"]
    x, y = (_blocked(value, sizes, {1: groups}) for value in (source, output))
    w = _blocked(weight, sizes, {0: groups} if filters[1] == 1 else {0: groups, 1: 1})
    threads, is_backward = torch.get_num_threads(), "grad_output" in named
    own = threads * _TABLES
    if is_low_precision(source) or max(named["stride"]) > 1:  # each thread repacks a sample
        own += min(threads, batch) * (2 * (x + y) if is_low_precision(source) else max(x, y)) // max(1, batch)
    if not is_backward:
        blocked_input = source.nbytes(sizes) if channels < 4 else x
        return copies + (w + own if last else max(blocked_input + w + own + y - output.nbytes(sizes), y))
    own += threads * w  # a partial gradient for each thread, or one to reorder
    reordering = x + source.nbytes(sizes) if max(named["stride"]) > 1 else 0  # the input's gradient, twice
    if is_small:  # both images are first copied into oneDNN's own tensors
        return source.nbytes(sizes) + output.nbytes(sizes) + max(x + y + own, reordering)
    return copies + (w + own if last else max(x + y + own, reordering))


def attention_bytes(op: Op, sizes: Sizes) -> int:
    """Each thread holds a tile of the scores, and in backward one of their gradient."""
    named = op.named
    *_, queries, width = concrete(named["query"].shape, sizes)
    rows = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    tile = rows * min(512, concrete(named["key"].shape, sizes)[-2])
    itemsize = named["query"].dtype.itemsize
    per_score = max(4, itemsize) + (2 * itemsize if is_low_precision(named["query"]) else 0)
    if (gradient := named.get("grad_out")) is None:
        return torch.get_num_threads() * (tile * per_score + rows * (2 + width) * max(4, itemsize))
    return unless_heads_are_inner(gradient, sizes) + torch.get_num_threads() * (2 * tile * per_score + 4 * rows)


def _blocked(value: Value, sizes: Sizes, groups_along: dict[int, int]) -> int:
    shape = list(concrete(value.shape, sizes))
    for dim, groups in groups_along.items():
        shape[dim] += -shape[dim] % (groups * _LANES) if shape[dim] // groups % _LANES else 0
    assert value.dtype
    return math.prod(shape) * value.dtype.itemsize
