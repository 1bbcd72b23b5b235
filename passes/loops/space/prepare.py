"""Puts a graph's wide ops into the forms that have stencils. Each step leaves a graph with the same results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.decompositions import norm_definitions
from lowtide.graph.builder import Builder
from lowtide.graph.intrinsics import is_fence
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_pointwise
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.loops.draws import with_free_draws
from lowtide.passes.loops.opening import opened, with_views_copied
from lowtide.passes.loops.space.sliding import POOL_GRADIENTS
from lowtide.passes.recompute.boundary import with_boundary
from lowtide.passes.recompute.repeat import with_repeats
from lowtide.passes.recompute.stable import stability
from lowtide.proposals import Context

aten = torch.ops.aten


def prepared(graph: Graph, narrow: float, context: Context) -> Graph:
    graph = with_free_draws(graph.but(ops=[op for op in graph.ops if not is_fence(op)]), context)
    wide = [op for op in graph.ops if any(graph.nbytes(value) > narrow for value in (*op.operands, *op.values))]
    norms = norm_definitions()
    builders = {op: context.builder(op.origin) for op in wide}
    graph = graph.replacing({op: builder.ops for op, builder in builders.items() if _written_again(op, builder)})
    return _with_slices_copied(
        opened(without_dead_code(graph), [op for op in wide if op.target in norms], context, norms), narrow
    )


def _with_slices_copied(graph: Graph, narrow: float) -> Graph:
    """A concatenation's gradient is read in parts, and the skip's part much later. Then only that part is kept."""
    slices = [op for op in graph.ops if op.name == "slice" and op.origin.backward and op.named["dim"] == 1]
    apart = [op for op in slices if all(user.name == "slice" for user in graph.users[op.args[0]])]
    return with_views_copied(graph, [op for op in apart if graph.nbytes(op.result) > narrow])


def with_activations_repeated(graph: Graph, narrow: float, context: Context) -> Graph:
    """Backward makes each activation again from the convolution's result, so that a tile holds one and not both."""
    graph, boundary = with_boundary(graph, context.model)
    is_stable, sources, repeated = stability(graph, boundary), dict[Value, Value](), set[Op]()
    for op in filter(is_pointwise, graph.ops[:boundary]):
        read = {sources.get(x, x) for x in map(graph.base, op.operands) if graph.nbytes(x) > narrow}
        if len(read) == 1 and (source := read.pop()) in graph.producer and is_stable(op):
            sources |= dict.fromkeys(op.values, source)
            repeated.add(op)
    return with_repeats(graph, boundary, repeated)


def _written_again(op: Op, builder: Builder) -> bool:
    if op.target is aten.convolution_backward.default:
        return _as_three_gradients(op, builder)
    if op.name in POOL_GRADIENTS:
        builder.ops.append(op.with_arguments(self=builder.trace(shape_alone, op.args[0], op.args[1].shape)))
        return True
    if not op.name.startswith(("reflection_pad", "replication_pad")):
        return False
    reflects, padding = op.name.startswith("reflection"), op.named["padding"]
    if op.name.endswith("backward"):
        builder.define(op.result, builder.trace(_unpadded, op.args[0], op.result.shape, padding, reflects))
    else:
        builder.define(op.result, builder.trace(_padded, op.args[0], padding, reflects))
    return True


def _as_three_gradients(op: Op, builder: Builder) -> bool:
    """The image's needs a halo that the weight's does not. It is the convolution in the other direction."""
    gradient, image, weight, _, stride, padding, dilation, transposed, _, groups, _ = op.named.values()
    of_image, of_weight, of_bias = (
        value if wanted else None for value, wanted in zip(op.results, op.args[-1], strict=True)
    )
    if of_weight:
        builder.ops.append(op.with_arguments(output_mask=[False, True, False]).but(results=(None, of_weight, None)))
    if of_bias:
        builder.define(of_bias, builder.trace(torch.sum, gradient, [0, *range(2, gradient.rank)]))
    if of_image:
        settings = [list(each) * ((image.rank - 2) // len(each)) for each in (stride, padding, dilation)]
        sizes = zip(image.shape[2:], gradient.shape[2:], weight.shape[2:], *settings, strict=True)
        if transposed:
            rest = [0] * (image.rank - 2)
            if any(more >= step for more, step in zip(op.named["output_padding"], settings[0], strict=False)):
                return False
        else:
            rest = [
                own - (made - 1) * step + 2 * pad - (size - 1) * gap - 1 for own, made, size, step, pad, gap in sizes
            ]
        arguments = gradient, weight, None, *settings, not transposed, rest, groups
        builder.emit(aten.convolution.default, *arguments, result=of_image)
    return True


def shape_alone(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An operand of which a kernel reads only the shape."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)


def _positions(length: Any, before: int, after: int, reflects: bool, device: torch.device) -> Tensor:
    at, last = torch.arange(-before, length + after, device=device), length - 1
    return last - (last - at.abs()).abs() if reflects else at.clamp(0, last)


def _padded(image: Tensor, padding: Sequence[int], reflects: bool) -> Tensor:
    for back, ends in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = image.dim() - 1 - back
        image = aten.index(image, [*[None] * dim, _positions(image.size(dim), *ends, reflects, image.device)])
    return image


def _unpadded(gradient: Tensor, shape: Sequence[int], padding: Sequence[int], reflects: bool) -> Tensor:
    for back, ends in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = gradient.dim() - 1 - back
        sizes = [*gradient.shape[:dim], shape[dim], *gradient.shape[dim + 1 :]]
        zeros = torch.zeros(sizes, dtype=gradient.dtype, device=gradient.device)
        at = _positions(shape[dim], *ends, reflects, gradient.device)
        gradient = aten.index_put(zeros, [*[None] * dim, at], gradient, True)
    return gradient
