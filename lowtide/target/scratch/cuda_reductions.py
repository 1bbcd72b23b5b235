"""When several blocks of threads share one result of a reduction, they exchange their parts through device memory.

The size of that buffer follows from the launch that ATen chooses in `Reduce.cuh`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_low_precision, reduced_dims
from lowtide.graph.sizes import Sizes, concrete
from lowtide.target.devices import target_of
from lowtide.target.gpus import Gpu
from lowtide.target.scratch.copies import converted

_WARP, _BLOCK = 32, 512
_FEWEST_TERMS, _MOST_TERMS = 16, 256  # for one thread
_SUMS = {"sum", "mean", "prod", "linalg_vector_norm"}


class _Axis(NamedTuple):
    stride: int
    size: int
    is_reduced: bool


def reduction_bytes(op: Op, sizes: Sizes) -> int:
    source = op.args[0]
    copy = source.nbytes(sizes) + op.result.nbytes(sizes) if op.name == "logsumexp" else 0
    if op.name in _SUMS and not (is_low_precision(source) and op.result.dtype is torch.float32):
        copy = converted(source, op.result.dtype, sizes)
    axes = _one_launch(source, reduced_dims(op), sizes)
    if is_low_precision(op.result) and source.nbytes(sizes) > 1 << 31:  # several launches share a float32 result
        copy += 2 * op.result.nbytes(sizes)
    return copy + _part_bytes(op) * _exchanged_parts(axes, target_of(source.device).card)


def _part_bytes(op: Op) -> int:
    itemsize = op.args[0].dtype.itemsize
    if op.name in ("var", "var_mean"):  # a mean, a sum of squares and two counts
        return 4 * max(4, itemsize)
    if op.name in ("argmax", "argmin") or len(op.values) == 2:  # a value and its index
        return 16
    assert op.result.dtype
    return max(4, op.result.dtype.itemsize) if op.name in (*_SUMS, "logsumexp") else op.result.dtype.itemsize


def _one_launch(source: Value, dims: tuple[int, ...], sizes: Sizes) -> list[_Axis]:
    """The axes of one launch, innermost first. ATen halves a reduction until every offset fits in 32 bits."""
    assert source.dtype
    layout = zip(concrete(source.stride, sizes), concrete(source.shape, sizes), strict=True)
    axes = sorted(_Axis(stride, size, dim in dims) for dim, (stride, size) in enumerate(layout) if size != 1)
    while sum(axis.stride * (axis.size - 1) for axis in axes) * source.dtype.itemsize >= 1 << 31:
        longest = max(axes, key=lambda axis: axis.stride * (axis.size - 1))
        axes[axes.index(longest)] = longest._replace(size=math.ceil(longest.size / 2))
    return axes


def _exchanged_parts(axes: list[_Axis], gpu: Gpu) -> int:
    terms = math.prod(axis.size for axis in axes if axis.is_reduced)
    results = math.prod(axis.size for axis in axes if not axis.is_reduced)
    if terms * results == 0 or terms < _MOST_TERMS:
        return 0
    if axes[0].is_reduced:  # the threads of a row share a result
        width, height = _block(terms, results, _BLOCK)
        vector, sharing, columns = 1, width * height, results
    else:  # each thread of a row has its own few results
        vector = math.gcd(4, results, *(axis.stride for axis in axes[1:])) if axes[0].stride == 1 else 1
        width, height = _block(results // vector, terms, _BLOCK // vector)
        sharing, columns = height, math.ceil(results // vector / width)
    per_thread = math.ceil(terms / sharing)
    room = gpu.processors * (gpu.threads_per_processor // (width * height))
    if per_thread < _MOST_TERMS or columns > room:
        return 0
    to_fill_the_card = min(math.ceil(room / columns), math.ceil(per_thread / _FEWEST_TERMS))
    blocks = max(to_fill_the_card, math.ceil(per_thread / _MOST_TERMS))
    return 0 if blocks == 1 else results * blocks * (1 if axes[0].is_reduced else width * vector)


def _block(across: int, down: int, threads: int) -> tuple[int, int]:
    """The width and height of a block, as powers of two."""
    across, down = (1 << (size.bit_length() - 1) for size in (across, down))
    height = min(down, threads // min(across, _WARP))
    return min(across, threads // height), height
