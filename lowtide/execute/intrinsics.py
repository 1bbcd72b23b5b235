"""What lowtide's own ops do when they run."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowtide.execute.arena import slot_for
from lowtide.execute.codegen import Runnable
from lowtide.execute.heap import keep_freed_memory
from lowtide.execute.shards import shards_of
from lowtide.graph.intrinsics import Loop, LoopResult
from lowtide.graph.ir import Value
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.graph.tiles import Tiles, corners


def loop_runner(loop: Loop, results: Sequence[Value], body: Runnable) -> Runnable:
    dims = (*loop.dims, *(result.dim for result in loop.results))
    filled = range(len(loop.dims), len(dims))
    if results[0].device.type == "cpu":
        keep_freed_memory()

    def run(operands: list[Any], sizes: Sizes) -> Sequence[Any]:
        outputs = [_allocate(value, kind, operands, sizes) for value, kind in zip(results, loop.results, strict=False)]
        tensors = [*operands, *outputs]
        outputs += operands[-1:] if loop.done else []
        operands.clear()
        extent = evaluate(loop.extent, sizes)
        if isinstance(loop, Tiles):
            for corner in corners(concrete(loop.extents, sizes), loop.edges(loop.rows)):
                body(tensors.copy(), {**sizes, **loop.named(corner)})
            return outputs
        own = extent - loop.last_rows(extent) if loop.leaves_last else extent
        for shards, rows in shards_of(tensors, dims, own, loop.rows_in(extent), loop.done, loop.skipped, filled):
            body(shards, {**sizes, loop.symbol: rows})
        return outputs

    return run


def _allocate(value: Value, kind: LoopResult, operands: Sequence[Tensor], sizes: Sizes) -> Tensor:
    shape, stride = concrete(value.shape, sizes), concrete(value.stride, sizes)
    if kind.over is not None and (taken := operands[kind.over]).is_contiguous():
        return taken.as_strided(shape, stride)
    if (tensor := slot_for(value, shape, stride)) is None:
        tensor = torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)
    return tensor if kind.dim is not None else tensor.fill_(kind.start)


def deliver(positions: Sequence[int], gradients: list[Any], _: Sizes) -> Generator[dict[int, Any], None, Sequence[Any]]:
    delivery = dict(zip(positions, gradients, strict=True))
    gradients.clear()
    yield delivery
    return ()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if total.is_cuda and total.dtype is torch.float32 and _cublas_widens(left):
        add: Any = torch.addmm if total.dim() == 2 else torch.baddbmm
        return add(total, left, right, out_dtype=total.dtype, out=total)
    return (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left.to(total.dtype), right.to(total.dtype))


def _cublas_widens(factor: Tensor) -> bool:
    """Whether it can multiply in this 16-bit type and add in float32."""
    if factor.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return factor.dtype is torch.bfloat16 and _has_bfloat16(factor.device)


@cache
def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
