"""The scratch of CUDA's fused attention. Each backward sums the queries' gradient in a float32 copy."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.graph.ir import Op
from lowtide.graph.kinds import is_low_precision
from lowtide.graph.ops import Scratch
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.target.scratch.copies import unless_heads_are_inner


def _cudnn_backward(op: Op, sizes: Sizes) -> int:
    return _query_sums(op, sizes, 1, 1)


def _flash_backward(op: Op, sizes: Sizes) -> int:
    named = op.named
    (_, heads, _, width), key_heads = concrete(named["query"].shape, sizes), evaluate(named["key"].shape[1], sizes)
    # With grouped queries, the gradients of keys and values are first made for every head.
    expanded = 2 * named["key"].nbytes(sizes) * heads // key_heads if heads != key_heads else 0
    copies = unless_heads_are_inner(named["grad_out"], sizes) + unless_heads_are_inner(named["out"], sizes)
    return _query_sums(op, sizes, 128, 32 if width <= 128 else 64) + expanded + copies


def _efficient(op: Op, sizes: Sizes) -> int:
    return 2 * op.result.nbytes(sizes) if _exceeds_registers(op, sizes) else 0


def _efficient_backward(op: Op, sizes: Sizes) -> int:
    sums = _query_sums(op, sizes, 64, 64) * (1 + _exceeds_registers(op, sizes))
    return sums + unless_heads_are_inner(op.named["grad_out_"], sizes)


def _exceeds_registers(op: Op, sizes: Sizes) -> bool:
    """Whether a 16-bit head is too wide to sum in registers, so that the kernel sums it in device memory."""
    return is_low_precision(op.named["value"]) and evaluate(op.named["value"].shape[-1], sizes) > 128


def _query_sums(op: Op, sizes: Sizes, tile_rows: int, tile_width: int) -> int:
    """The bytes of the queries' float32 gradient: padded to whole tiles, with one more number for each query."""
    batch, heads, rows, width = concrete(op.named["query"].shape, sizes)
    return 4 * batch * heads * (rows + -rows % tile_rows) * (width + -width % tile_width + 1)


RULES: dict[Scratch, Callable[[Op, Sizes], int]] = {
    Scratch.CUDNN_ATTENTION_BACKWARD: _cudnn_backward,
    Scratch.FLASH_ATTENTION_BACKWARD: _flash_backward,
    Scratch.EFFICIENT_ATTENTION: _efficient,
    Scratch.EFFICIENT_ATTENTION_BACKWARD: _efficient_backward,
}
