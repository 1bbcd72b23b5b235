"""Recovers a batched matmul's operands as they were before `matmul` flattened and copied them, and multiplies them."""

from __future__ import annotations

import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import CASTS, RESHAPES
from lowtide.graph.sizes import Shape, same_shape

aten = torch.ops.aten

_BATCH_LETTERS = string.ascii_uppercase


@dataclass(frozen=True)
class Matrices:
    """The matrices of `value`, which has any number of batch dimensions, each transposed or not."""

    value: Value
    transposed: bool = False

    @property
    def batch(self) -> Shape:
        return self.value.shape[:-2]

    @property
    def repeated(self) -> tuple[int, ...]:
        """The batch dimensions along which the matrices are all the same one."""
        return tuple(dim for dim, size in enumerate(self.batch) if size != 1 and self.value.stride[dim] == 0)


def swaps_last_two(op: Op) -> bool:
    if op.target not in (aten.permute.default, aten.transpose.int) or (rank := op.result.rank) < 2:
        return False
    if op.target is aten.transpose.int:
        return {op.args[1] % rank, op.args[2] % rank} == {rank - 2, rank - 1}
    return [dim % rank for dim in op.args[1]] == [*range(rank - 2), rank - 1, rank - 2]


def regroups_batch(op: Op) -> bool:
    """Whether it leaves each matrix as it is, and at most reshapes the batch."""
    if op.target in RESHAPES:
        return op.args[0].rank >= 2 and op.result.rank >= 2 and same_shape(op.args[0].shape[-2:], op.result.shape[-2:])
    return op.target in (aten.clone.default, aten.alias.default)


def is_cast(op: Op) -> bool:
    return op.target in CASTS and op.args[0].device == op.result.device and op.args[0].is_floating


def unflattened(graph: Graph, operand: Value) -> Matrices:
    """The earliest form of `operand` that shows a broadcast, or else `operand` itself."""
    found = current = Matrices(operand)
    casts = 0
    while (op := graph.producer.get(current.value)) and graph.root(current.value) not in graph.written:
        casts += is_cast(op)
        if casts > 1 or not (swaps_last_two(op) or regroups_batch(op) or is_cast(op)):
            break
        current = Matrices(op.args[0], current.transposed != swaps_last_two(op))
        if current.repeated and graph.root(current.value) not in graph.written:
            found = current
    return found


def multiply(
    builder: Builder, left: Matrices, right: Matrices, batch: Shape, summed: Collection[int], dtype: torch.dtype | None
) -> Value:
    """The products over `batch`, summed over the batch dimensions in `summed`, as one contraction."""
    sides = [side if same_shape(side.batch, batch) else None for side in (left, right)]
    dropped = [set(side.repeated if side else ()) for side in sides]
    dropped[0] -= dropped[1]  # one of them must keep the dimension
    letters = _BATCH_LETTERS[: len(batch)]
    kept = "".join(letter for dim, letter in enumerate(letters) if dim not in summed)

    def contract(first: Tensor, second: Tensor, sizes: Sequence[int]) -> Tensor:
        terms, operands = [], []
        for tensor, side, drop, matrix in zip((first, second), (left, right), dropped, ("mk", "kn"), strict=True):
            tensor = tensor.reshape(*sizes, *tensor.shape[-2:])
            operands.append(without_dims(tensor, drop).to(dtype))
            batch_letters = "".join(letter for dim, letter in enumerate(letters) if dim not in drop)
            terms.append(batch_letters + (matrix[::-1] if side.transposed else matrix))
        return torch.einsum(f"{','.join(terms)}->{kept}mn", *operands)

    return builder.trace(contract, left.value, right.value, list(batch))


def without_dims(tensor: Tensor, dims: Collection[int]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        tensor = tensor.select(dim, 0)
    return tensor
