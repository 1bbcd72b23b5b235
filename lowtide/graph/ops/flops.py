"""The floating-point operations of each family of heavy ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from lowtide.graph.ir import Op, Value
from lowtide.graph.ops.arguments import tensor_arguments
from lowtide.graph.sizes import Sizes, concrete, evaluate

# A backward kernel makes two or three gradients, and attention's repeats the forward too.
_BACKWARD_PASSES = 2.5
_CPU_KEYS, _GPU_KEYS = 512, 128


def product(op: Op, sizes: Sizes) -> float:
    return 2 * evaluate(op.result.numel, sizes) * evaluate(tensor_arguments(op)[-1].shape[-2], sizes)


def attention(op: Op, sizes: Sizes) -> float:
    named = op.named
    keys = evaluate(named["key"].shape[-2], sizes)
    if named.get("is_causal"):  # the kernel skips only whole blocks of keys
        keys = min(keys, (keys + (_CPU_KEYS if "for_cpu" in op.name else _GPU_KEYS)) / 2)
    return 4 * evaluate(named["query"].numel, sizes) * keys


def convolution(op: Op, sizes: Sizes) -> float:
    output: Value = op.named.get("grad_output", op.result)
    return 2 * evaluate(output.numel, sizes) * math.prod(concrete(op.named["weight"].shape[1:], sizes))


def convolution_backward(op: Op, sizes: Sizes) -> float:
    return _BACKWARD_PASSES / 2 * sum(op.named["output_mask"][:2]) * convolution(op, sizes)


def like_a_product(op: Op, sizes: Sizes) -> float:
    """A guess: each element of the largest operand meets each column of the result."""
    largest = max(op.operands, key=lambda value: value.nbytes(sizes))
    return 2 * evaluate(largest.numel, sizes) * max(concrete(op.result.shape[-1:], sizes), default=1)


def backward_of(forward: Callable[[Op, Sizes], float]) -> Callable[[Op, Sizes], float]:
    return lambda op, sizes: _BACKWARD_PASSES * forward(op, sizes)
