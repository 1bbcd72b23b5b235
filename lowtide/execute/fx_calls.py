"""What an FX graph calls where a plan has one of lowtide's own ops. `to_fx.py` writes the calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.execute.draws import Draw
from lowtide.execute.shards import shards_of
from lowtide.graph.checks import ASSERT, InRange
from lowtide.graph.ir import Value
from lowtide.graph.tiles import corners
from lowtide.lazy.programs import DEFERRED, Site
from lowtide.lazy.starts import deferred_call
from lowtide.options import Options


def for_each_shard(
    body: Callable[..., Any],
    operands: Sequence[Any],
    results: Sequence[Tensor],
    *,
    dims: Sequence[int | None],
    extent: int,
    rows: int,
    first: int = 0,
    sizes: Sequence[int] = (),
    skipped: int | None = None,
) -> Sequence[Tensor]:
    """Call `body(*shards, rows, *sizes)` on up to `rows` rows at a time, from row `first`. It writes to `results`.

    `dims` has the dimension along which each operand and result is cut, or None if it is passed whole.
    `skipped` is the position of an operand that marks rows which need not run.
    """
    filled = range(len(operands), len(dims))
    for shards, count in shards_of([*operands, *results], dims, extent, rows, first, skipped, filled):
        body(*shards, count, *sizes)
        shards.clear()
    return results


def for_each_tile(
    body: Callable[..., Any],
    operands: Sequence[Any],
    results: Sequence[Tensor],
    extents: Sequence[int],
    edges: Sequence[int],
    sizes: Sequence[int],
) -> Sequence[Tensor]:
    """Call `body(*operands, *results, *edges, *starts, *sizes)` for each tile of a grid. It writes to `results`."""
    for corner in corners(extents, edges):
        body(*operands, *results, *corner, *sizes)
    return results


def in_memory_of(dead: Tensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    """A loop's result, in the memory of an operand whose rows it replaces."""
    return dead.as_strided(shape, stride) if dead.is_contiguous() else dead.new_empty_strided(shape, stride)


def on_demand(body: Callable[..., Any], operands: Sequence[Any], *, sizes: Sequence[int], **like: Any) -> Tensor:
    """A tensor that is `body(*operands, *sizes)`, computed when it is first read."""
    site = Site(DEFERRED, Options(), "")
    return deferred_call(site, lambda *held: body(*held, *sizes)[0], operands, Value("output", **like))


def recorded(draw: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The generator's state before `draw`, followed by its results."""
    return Draw(draw, device).record(*args, **kwargs)


def replayed(draw: Any, device: torch.device, state: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return Draw(draw, device).replay(state, *args, **kwargs)


def check(condition: Tensor, message: str) -> None:
    ASSERT(condition, message)


def check_range(indices: Tensor, *bounds: int, noun: str, is_index_error: bool) -> None:
    InRange(IndexError if is_index_error else RuntimeError, noun)(indices, *bounds)
