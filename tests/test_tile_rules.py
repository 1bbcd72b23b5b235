"""Each stencil against its op on a whole tensor: torch's own samples, forward and backward, in uneven tiles."""

import warnings
from collections import Counter
from dataclasses import replace
from itertools import combinations, islice

import pytest
import torch
import torch.nn.functional as F

from lowtide.compat.symbolic import Scope
from lowtide.cost.estimate import Model
from lowtide.execute.driver import runnable
from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Value
from lowtide.graph.simplify import simplified
from lowtide.graph.tiles import Tiles
from lowtide.graph.validate import validate
from lowtide.options import Options
from lowtide.passes.loops.space.emit import with_tiles
from lowtide.passes.loops.space.keeping import Keeping
from lowtide.passes.loops.space.prepare import prepared
from lowtide.passes.loops.space.region import Space
from lowtide.policy import changed_policy
from lowtide.proposals import Context

ATEN = Options(executor="aten", strict=True)


def graph_of(function, tensors):
    """Forward and backward of `function`, whose first tensor is the image."""
    inputs = [Value(f"input{at}", tuple(x.shape), x.stride(), x.dtype) for at, x in enumerate(tensors)]

    def both(image, *others):
        with torch.enable_grad():
            leaves = [each.requires_grad_() for each in (image.neg(), *(x.neg() for x in others))]
            result = function(*leaves)
            return result, *torch.autograd.grad(result.sin().sum(), leaves)

    builder = Builder(Scope({}))
    outputs = builder.trace(both, *inputs)
    return simplified(Graph(tuple(inputs), tuple(builder.ops), tuple(outputs)))


def ops_in_tiles(function, tensors, axes):
    """Checks every size of tile, and counts the ops that ran on tiles."""
    graph, context, seen = graph_of(function, tensors), Context(ATEN, Model("aten", {})), Counter()
    expected = runnable(graph, ATEN)(list(tensors), {})
    ready = prepared(graph, 0, context)
    image = next(op.result for op in ready.ops if op.name == "neg")
    for dims in axes:
        space = Space(ready, [image], dims, 0)
        keeping = Keeping(space, context.model)
        keeping.drop(1)
        tiled = with_tiles(space, keeping.phases(), keeping.whole, context)
        validate(tiled, graph)
        seen.update(op.name for op in space.stencils)
        for rows in (1, 2, 3):
            loops = {
                op: [op.but(target=replace(op.target, rows=rows))] for op in tiled.ops if isinstance(op.target, Tiles)
            }
            found = runnable(tiled.replacing(loops), ATEN)(list(tensors), {})
            torch.testing.assert_close(found, expected, equal_nan=True)
    return seen


def spatial_axes(rank, spatial):
    dims = range(rank - spatial, rank)
    return [*combinations(dims, 1), *([tuple(dims)] if spatial > 1 else [])]


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture(autouse=True)
def any_halo():
    with changed_policy(longest_shift=100):
        yield


IMAGE = 2, 4, 11, 9
CASES = {
    "strided": (
        lambda x, w: F.conv2d(x, w, stride=(2, 3), padding=(2, 1), dilation=(2, 1)),
        (6, 4, 3, 2),
        "convolution",
    ),
    "gaps": (lambda x, w: F.conv2d(x, w, stride=3, groups=2), (6, 2, 1, 2), "convolution_backward"),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), 1, (1, 2)), (4, 3, 4, 2), "convolution"),
    "causal": (lambda x, w: F.conv2d(F.pad(x, (0, 0, 2, 0)), w), (3, 4, 3, 1), "constant_pad_nd"),
    "constant": (lambda x: F.pad(x, (2, -1, -2, 3, 1, 0), value=0.5), None, "constant_pad_nd"),
    "reflect": (lambda x: F.pad(x, (3, 1, 2, 4), mode="reflect"), None, "index_put"),
    "replicate": (lambda x: F.pad(x, (3, 1, 0, 4), mode="replicate"), None, "index_put"),
    "max": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), None, "max_pool2d_with_indices_backward"),
    "sparse max": (lambda x: F.max_pool2d(x, 2, 3, ceil_mode=True), None, "max_pool2d_with_indices_backward"),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1), None, "avg_pool2d_backward"),
    "joined": (lambda x: torch.cat([x[:, :, -2:], x.cos(), x[:, :, 1:4]], 2), None, "cat"),
    "group norm": (lambda x, w: F.group_norm(x, 2, w, w), (4,), "var_mean"),
    "instance norm": (lambda x, w: F.instance_norm(x + 1e4, weight=w), (4,), "var_mean"),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), (4,), "var_mean"),
    "gate": (lambda x: x * x.amax((2, 3), keepdim=True).sigmoid(), None, "amax"),
    "linear": (lambda x, w: F.linear(x.permute(0, 2, 3, 1), w), (5, 4), "mm"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stencil_gives_the_whole_ops_results(name):
    function, weight, wanted = CASES[name]
    tensors = [noise(*IMAGE), *([noise(*weight)] if weight else [])]
    assert ops_in_tiles(function, tensors, [(2,), (2, 3), (0,)])[wanted]


SAMPLED = {
    **{f"{kind}{rank}d": rank for kind in ("conv", "conv_transpose", "avg_pool", "max_pool") for rank in (1, 2, 3)},
    "pad": 1,
    "interpolate": 1,
    "group_norm": 1,
    "instance_norm": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_torchs_own_samples(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    seen = Counter()
    # Circular padding writes in place, which only a captured graph can have. tests/test_tiles.py has it.
    for op in (op for op in op_db if op.name == f"nn.functional.{name}" and op.variant_test_name != "circular"):
        samples = [x for x in op.sample_inputs("cpu", torch.float64) if x.input.dim() > 2 and x.input.numel()]
        for sample in islice(samples, 0, None, 1 + len(samples) // 24):
            weights = [x for x in sample.args[:2] if isinstance(x, torch.Tensor) and name.startswith("conv")]

            def function(image, *given, op=op, sample=sample):
                rest = [*sample.args[len(given) :], *sample.kwargs.values()]
                rest = [torch.ones(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in rest]
                count = len(sample.args) - len(given)
                result = op(image, *given, *rest[:count], **dict(zip(sample.kwargs, rest[count:], strict=True)))
                return result[0] if isinstance(result, tuple) else result

            seen += ops_in_tiles(function, [sample.input, *weights], spatial_axes(sample.input.dim(), SAMPLED[name]))
    assert seen.keys() & {"convolution", "constant_pad_nd", "_unsafe_index", "var_mean"} or any(
        "pool" in x for x in seen
    )
