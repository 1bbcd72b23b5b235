"""How tensors lie in memory as they enter and leave generated code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.graph.ir import Value
from lowtide.graph.sizes import Shape, Size, Sizes, concrete
from lowtide.target.segments import Segment

# A GPU's kernel assumes that its inputs start at a multiple of this many bytes, unless it was compiled not to.
_ALIGNMENT = 16
# Copying an input up to this size costs less than compiling the segment again.
_FEW_BYTES = 16 << 10


class Declared(NamedTuple):
    """What the graph says of an output. One that is written in place keeps its own strides, so `stride` is None."""

    shape: Shape
    stride: Shape | None

    def at(self, evaluate: Callable[[Size], Any]) -> Declared:
        return Declared(tuple(map(evaluate, self.shape)), self.stride and tuple(map(evaluate, self.stride)))


def declared_layouts(segment: Segment) -> tuple[Declared, ...]:
    aliases = {value for op in segment.ops if op.traits.aliases_first for value in op.values}
    return tuple(Declared(x.shape, None if x in aliases or 0 in x.stride else x.stride) for x in segment.outputs)


def laid_out_as(tensor: Tensor, declared: Declared) -> Tensor:
    """Inductor is asked for the declared layout, but does not always give it: torch 2.11 can drop a `keepdim`."""
    shape, stride = declared
    if tensor.shape != shape:
        tensor = tensor.reshape(shape)
    if stride is None or tensor.stride() == stride:
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(shape, tensor.stride(), stride, strict=True)):
        return tensor.as_strided(shape, stride)
    return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def misaligned(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """The positions of the misaligned inputs.

    It tests offsets, not addresses. The allocator's blocks are aligned, and asking for an address counts as a write.
    """
    return tuple([at for at, x in enumerate(inputs) if x.storage_offset() * x.itemsize % _ALIGNMENT])


def is_costly_to_align(value: Value, stride: Shape, sizes: Sizes) -> bool:
    """Whether an aligned copy would be large. Inductor copies all the memory that the tensor spans, gaps included."""
    assert value.dtype
    span = sum((size - 1) * step for size, step in zip(concrete(value.shape, sizes), stride, strict=True))
    return span * value.dtype.itemsize > _FEW_BYTES
