"""*Opening* an op replaces it with simpler ops. This is tried when the op itself cannot be split as a region needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.decompositions import composite_definitions
from lowtide.graph.from_fx import UnsupportedGraphError
from lowtide.graph.ir import Graph, Op, call
from lowtide.graph.kinds import is_heavy, is_product, is_zeros
from lowtide.graph.ops import info
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.graph.sizes import dense_strides, same_shape
from lowtide.proposals import Context

aten = torch.ops.aten

Definitions = dict[Any, Callable[..., Any]]


def opened(graph: Graph, ops: Collection[Op], context: Context, definitions: Definitions | None = None) -> Graph:
    """Open those of `ops` that have a definition, by default a usual one. Returns `graph` itself if none has."""
    definitions = definitions or _definitions()
    visible = set(escaping(graph))
    replacements = {}
    for op in ops:
        # A view that the user receives must stay a view.
        stays = op.is_view and any(graph.root(value) is graph.root(op.result) for value in visible)
        # Attention and convolution would need far more memory as formulas than as single kernels.
        stays = stays or op.is_ordered or bool(op.writes) or (is_heavy(op) and not is_product(op))
        if not stays and (parts := _added_to_zeros(graph, op, context) or _parts(op, definitions, context)):
            replacements[op] = parts
    return without_dead_code(graph.replacing(replacements)) if replacements else graph


def with_views_copied(graph: Graph, views: Collection[Op]) -> Graph:
    """A loop can then store the copy in place of all that is viewed. Returns `graph` itself if no copy is allowed."""
    observed = [*escaping(graph), *(x for op in graph.ops if info(op).reads_storage for x in op.operands)]
    fixed, replacements = {*map(graph.root, observed), *graph.written, *graph.inputs}, {}
    for op in (op for op in views if not op.unpacks and graph.root(op.result) not in fixed):
        view, copy = op.result.like(), op.result.like(stride=dense_strides(op.result.shape))
        copying = call(aten.clone.default, view, memory_format=torch.contiguous_format, result=copy)
        replacements[op] = [op.but(results=(view,)), copying, call(aten.alias.default, copy, result=op.result)]
    return graph.replacing(replacements) if replacements else graph


def can_be_opened(target: Any) -> bool:
    return target in _definitions()


def _added_to_zeros(graph: Graph, op: Op, context: Context) -> list[Op] | None:
    """A scatter that adds can be split along its indices once it starts from zeros."""
    rule = info(op).split_into_zeros
    if rule is None or not rule(op) or is_zeros(graph, op.args[0]) or not op.result.is_floating:
        return None

    def added(args: Sequence[Any]) -> Tensor:
        return args[0] + op.target(
            torch.zeros(args[0].shape, dtype=args[0].dtype, device=args[0].device), *args[1:], **op.kwargs
        )

    builder = context.builder(op.origin)
    builder.define(op.result, builder.trace(added, op.args))
    return builder.ops


def _parts(op: Op, definitions: Definitions, context: Context) -> list[Op] | None:
    if op.target not in definitions or not all(value.dtype for value in (*op.operands, *op.values)):
        return None
    builder = context.builder(op.origin)
    # Decompose one level only. The parts may be splittable already, and opening them too would slow them down.
    only = {op.target: definitions[op.target]}
    try:
        results = builder.trace(
            lambda target, args, kwargs: target(*args, **kwargs),
            op.target,
            op.args,
            dict(op.kwargs),
            decompositions=only,
        )
    except UnsupportedGraphError:
        return None
    pairs = [(old, new) for old, new in zip(op.results, results if op.unpacks else [results], strict=True) if old]
    if any(part.target is op.target for part in builder.ops) or not all(
        new and old.dtype == new.dtype and same_shape(old.shape, new.shape) for old, new in pairs
    ):
        return None
    for old, new in pairs:
        builder.define(old, new)
    return builder.ops


@cache
def _definitions() -> Definitions:
    return composite_definitions() | {
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.var_mean.correction: _var_mean,
        aten.var.correction: lambda *args, **options: aten.var_mean.correction(*args, **options)[0],
        aten.addmm.default: _addmm,
        aten.argmax.default: lambda x, dim=None, keepdim=False: _position(x, torch.amax, dim, keepdim),
        aten.argmin.default: lambda x, dim=None, keepdim=False: _position(x, torch.amin, dim, keepdim),
        aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), _position(x, torch.amax, dim, keepdim)),
        aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), _position(x, torch.amin, dim, keepdim)),
        aten.diagonal.default: _diagonal,
        aten.diagonal_copy.default: _diagonal,
        aten.diagonal_scatter.default: _diagonal_scatter,
        aten.new_zeros.default: lambda x, size, **options: _new_full(x, size, 0, **options),
        aten.new_ones.default: lambda x, size, **options: _new_full(x, size, 1, **options),
        aten.new_full.default: _new_full,
        aten._conj.default: torch.conj_physical,
        aten.repeat.default: _repeat,
        aten.index_put.default: _put_where,
    }


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=torch.promote_types(dtype or x.dtype, torch.float32))
    return (total / (x.numel() // total.numel())).to(dtype or x.dtype)


def _var_mean(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    """torch's own definition ends in `prims.var`, which has no split rule and which Inductor cannot lower."""
    if x.is_complex():
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = _mean(wide, dim, True)
    squares = (wide - mean).square().sum(dim, keepdim)
    freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    return (squares / torch.sym_max(0, freedom)).to(x.dtype), mean.reshape(squares.shape).to(x.dtype)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return left.mm(right) + bias if beta == alpha == 1 else NotImplemented


def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    pairs = list(zip(counts, [*[1] * (len(counts) - x.dim()), *x.shape], strict=True))
    tiles = x.reshape([each for _, size in pairs for each in (1, size)]).expand(
        [each for pair in pairs for each in pair]
    )
    return tiles.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


def _put_where(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = value`, for one value."""
    *skipped, mask = indices
    if mask is None or mask.dtype is not torch.bool or values.numel() != 1 or any(each is not None for each in skipped):
        return NotImplemented
    mask, value = mask[(..., *[None] * (x.dim() - len(skipped) - mask.dim()))], values.reshape(()).to(x.device)
    return torch.where(mask.to(x.device), x + value if accumulate else value, x)


def _position(x: Tensor, extreme: Callable[..., Tensor], dim: int | None, keepdim: bool) -> Tensor:
    if dim is None:
        return NotImplemented
    positions = torch.arange(x.shape[dim], device=x.device).view([-1, *[1] * (x.dim() - 1 - dim % x.dim())])
    is_extreme = (x == extreme(x, dim, True)) | (x != x)  # as in torch, the first NaN wins
    return torch.where(is_extreme, positions, x.shape[dim]).amin(dim, keepdim)


def _is_square(x: Tensor, offset: int) -> bool:
    return x.dim() == 2 and offset == 0 and x.shape[0] == x.shape[1]


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if not _is_square(x, offset):
        return NotImplemented
    return x.gather(1, torch.arange(x.shape[0], device=x.device).unsqueeze(1)).squeeze(1)


def _diagonal_scatter(x: Tensor, diagonal: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if not _is_square(x, offset):
        return NotImplemented
    positions = torch.arange(x.shape[0], device=x.device)
    return torch.where(positions.unsqueeze(1) == positions, diagonal.unsqueeze(1).to(x.dtype), x)


def _new_full(x: Tensor, size: Sequence[int], value: float, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.full(size, value, dtype=dtype or x.dtype, device=device or x.device)
