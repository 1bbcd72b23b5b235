"""The scratch of CUDA's kernels. tests/gpu/test_scratch.py measures it."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import factors, is_product, is_reduction
from lowtide.graph.ops import Scratch
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.target.devices import target_of
from lowtide.target.scratch import cuda_attention
from lowtide.target.scratch.copies import (
    contiguous_copies,
    converted,
    convolution_copies,
    is_channels_last,
    needs,
    suits_blas,
    unless_contiguous,
)
from lowtide.target.scratch.cuda_reductions import reduction_bytes

Rule = Callable[[Op, Sizes], int]
_RULES: dict[Scratch, Rule] = dict(cuda_attention.RULES)

# Bytes for each index that is sorted together with its position: both, their sorted forms, and the sort's own.
_SORTED_INDEX = 32


def scratch_bytes(op: Op, sizes: Sizes) -> int:
    if is_product(op):
        return sum(value.nbytes(sizes) for value in factors(op) if not suits_blas(value, sizes))
    if is_reduction(op):
        return reduction_bytes(op, sizes)
    return contiguous_copies(op, sizes) + sum(rule(op, sizes) for reason, rule in _RULES.items() if needs(op, reason))


def _scratch_of(reason: Scratch) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES[reason] = rule
        return rule

    return register


_scratch_of(Scratch.CONVOLUTION)(convolution_copies)


def room_for_workspace(op: Op, sizes: Sizes) -> int:
    """What a limit leaves free for cuDNN, which alone knows its need. Its fast kernels want channels last."""
    if not needs(op, Scratch.CONVOLUTION) or target_of(op.result.device).is_cpu:
        return 0
    return sum(value.nbytes(sizes) for value in (*op.operands, *op.values) if not is_channels_last(value))


@_scratch_of(Scratch.GPU_TEMPORARY)
def _one_temporary(op: Op, sizes: Sizes) -> int:
    return op.args[0].nbytes(sizes)


@_scratch_of(Scratch.GPU_TWO_TEMPORARIES)
def _two_temporaries(op: Op, sizes: Sizes) -> int:
    return 2 * op.args[0].nbytes(sizes) - op.result.nbytes(sizes)


@_scratch_of(Scratch.PADDED_POINTS)
def _padded_points(op: Op, sizes: Sizes) -> int:
    return sum(points.nbytes(sizes) for points in op.args)


@_scratch_of(Scratch.CONVERTED_OPERANDS)
def _conversions(op: Op, sizes: Sizes) -> int:
    numbers = op.args[1:] if op.name == "where" else op.args[:1]
    return sum(converted(value, op.result.dtype, sizes) for value in numbers if isinstance(value, Value))


@_scratch_of(Scratch.PARTIAL_ROWS)
def _partial_rows(op: Op, sizes: Sizes) -> int:
    """With many indices, the kernel sorts them, and sums each run of up to ten equal ones into its own float32 row."""
    count, (rows, width) = evaluate(op.args[1].numel, sizes), concrete(op.result.shape, sizes)
    if count <= 3072 and not op.named["scale_grad_by_freq"]:
        return 0
    runs = count // 10 + min(count, rows)
    return runs * (width * max(4, op.args[0].dtype.itemsize) + 16) + count * _SORTED_INDEX


@_scratch_of(Scratch.SORTED_WRITES)
def _sorted_writes(op: Op, sizes: Sizes) -> int:
    """An accumulating write sorts its indices, and needs the values and the destination to be contiguous."""
    indices = [index for index in op.args[1] if index is not None]
    if not op.named["accumulate"] or any(index.dtype is torch.bool for index in indices):
        return 0
    count = math.prod(torch.broadcast_shapes(*(concrete(index.shape, sizes) for index in indices)))
    return count * (_SORTED_INDEX + 16) + unless_contiguous((op.args[0], op.args[2]), sizes)


@_scratch_of(Scratch.SORTED_ROWS)
def _sorted_rows(op: Op, sizes: Sizes) -> int:
    fits_in_a_block = _length(op, sizes) <= 4096
    return 0 if fits_in_a_block else evaluate(op.args[0].numel, sizes) * _SORTED_INDEX


@_scratch_of(Scratch.DIGIT_COUNTS)
def _digit_counts(op: Op, sizes: Sizes) -> int:
    """A large selection counts 256 digits for each row, and again for each block that works on the row."""
    length, elements = _length(op, sizes), evaluate(op.args[0].numel, sizes)
    if length < 400 or elements < 400_000:
        return 0
    threads = 6 * 256 * target_of(op.result.device).card.processors
    blocks = math.ceil(length / (256 * min(64, max(4, math.ceil(elements / threads)))))
    return elements // length * (1044 + 520 * blocks)


@_scratch_of(Scratch.PARTIAL_WEIGHT_GRADIENTS)
def _partial_weight_gradients(op: Op, sizes: Sizes) -> int:
    """An upper bound. With very many narrow rows, the kernel sums in two phases and stores the partial sums."""
    width = math.prod(concrete(op.named["normalized_shape"], sizes))
    is_tall = evaluate(op.named["input"].numel, sizes) > 65536 * width
    weights = sum(op.named["output_mask"][1:])
    is_staged = weights and is_tall and width // 32 < target_of(op.result.device).card.processors // 2
    return (9 + 4 * weights) << 20 if is_staged else 0


def _length(op: Op, sizes: Sizes) -> int:
    source = op.args[0]
    return evaluate(source.shape[op.named["dim"]], sizes) if source.rank else 1
