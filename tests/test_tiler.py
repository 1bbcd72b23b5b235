"""What the proposers of loops share: how rows pass through an op, the accumulators' types, and recipes."""

import pytest
import torch
import torch.nn.functional as F

from lowtide.compat.symbolic import Scope
from lowtide.cost.estimate import Model
from lowtide.execute.driver import runnable
from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Value, call
from lowtide.graph.recipes import recipe_of
from lowtide.options import Options
from lowtide.passes.loops.additions import with_exact_additions
from lowtide.passes.loops.batch.by_layer import BatchByLayer
from lowtide.passes.loops.batch.region import Seeds
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.phases import phases_of
from lowtide.passes.loops.placement import placements_of
from lowtide.passes.loops.region import Phase, Region
from lowtide.passes.loops.tiling import Tiling
from lowtide.passes.loops.wide.region import Wide
from lowtide.proposals import Context

aten = torch.ops.aten
OPTIONS = Options(executor="aten")
CONTEXT = Context(OPTIONS, Model("aten", {}))


def traced(function, *tensors):
    inputs = [Value(f"input{at}", tuple(x.shape), x.stride(), x.dtype) for at, x in enumerate(tensors)]
    builder = Builder(Scope({}))
    result = builder.trace(function, *inputs)
    return Graph(tuple(inputs), tuple(builder.ops), (result,))


def with_the_last_op_in_a_loop(region, tiling):
    op = region.graph.ops[-1]
    region.include(op, region.place(op, op.operands[0], tiling))
    return with_loops(region, [Phase([op], list(op.values))], CONTEXT, rows=2)


@pytest.mark.parametrize(
    ("dims", "shape", "expected"),
    [
        ((0,), (12, 5), Tiling((12, 5), (0,), inner=4)),
        ((1,), (12, 5), Tiling((12, 5), (0,), outer=3)),
        ((1,), (60,), Tiling((60,), (0,), inner=5, outer=3)),
        ((1,), (3, 2, 2, 5), Tiling((3, 2, 2, 5), (1, 2))),
        ((0, 1), (12, 5), Tiling((12, 5), (0,))),
        ((1,), (6, 10), None),
    ],
)
def test_rows_pass_through_a_reshape_and_back(dims, shape, expected):
    graph, tiling = traced(lambda x: x.view(shape), torch.empty(3, 4, 5)), Tiling((3, 4, 5), dims)
    (op,) = graph.ops
    forth = [each.results[0] for each in placements_of(graph, op, op.args[0], tiling)]
    assert forth == ([expected] if expected else [])
    for result in forth:
        assert [each.operands[0] for each in placements_of(graph, op, op.result, result)] == [tiling]


def test_rows_with_an_outer_are_cut_from_a_tensor_with_gaps():
    x = torch.randn(15, 8)[:, :4]
    graph = traced(torch.sin, x)
    looped = with_the_last_op_in_a_loop(BatchByLayer(graph, Seeds(5, ())), Tiling((15, 4), (0,), outer=3))
    torch.testing.assert_close(runnable(looped, OPTIONS)([x], {})[0], x.sin())


def convolution_gradients(gradient, x, weight):
    arguments = [4], [1], [0], [1], False, [0], 1, [False, True, True]
    return aten.convolution_backward(gradient, x, weight, *arguments)[1]


@pytest.mark.parametrize("region", [lambda graph: Region(graph, 6), lambda graph: BatchByLayer(graph, Seeds(6, ()))])
@pytest.mark.parametrize(
    ("function", "shapes", "dim", "dtype", "expected"),
    [
        (torch.mm, [(3, 6), (6, 4)], 1, torch.float32, [torch.float32]),
        (torch.mm, [(3, 6), (6, 4)], 1, torch.bfloat16, [torch.float32]),
        (lambda x: x.sum(0), [(6, 3, 4)], 0, torch.float32, [torch.float64]),
        (convolution_gradients, [(6, 4, 5), (6, 3, 7), (4, 3, 3)], 0, torch.float32, [torch.float32, torch.float64]),
    ],
    ids=["matmul", "bfloat16", "reduction", "convolution and bias"],
)
def test_every_kind_of_loop_has_the_same_accumulators(region, function, shapes, dim, dtype, expected):
    graph = traced(function, *(torch.empty(shape, dtype=dtype) for shape in shapes))
    looped = with_the_last_op_in_a_loop(region(graph), Tiling(shapes[0], (dim,)))
    (loop,) = (op for op in looped.ops if hasattr(op.target, "body"))
    assert [value.dtype for value in loop.values] == expected


def test_a_recipe_stops_where_it_is_told_to():
    graph = traced(lambda x: x.sin().cos().exp(), torch.empty(3))
    sin, cos, exp = graph.ops
    recipe = recipe_of(graph, [exp.result], lambda value: value is not sin.result)
    assert (recipe.ops, recipe.sources, recipe.is_blocked) == ([cos, exp], [sin.result], False)


@pytest.mark.parametrize("once", [lambda x: x == x.amax(), torch.rand_like], ids=["comparison", "draw"])
def test_a_recipe_never_has_an_op_that_would_give_another_result(once):
    graph = traced(lambda x: once(x) * 2, torch.empty(3))
    *_, blocker, product = graph.ops
    recipe = recipe_of(graph, [product.result], lambda _: True)
    assert (recipe.ops, recipe.sources, recipe.is_blocked) == ([product], [blocker.result], True)


@pytest.mark.parametrize("flipped", [False, True])
def test_a_value_that_is_compared_with_its_maximum_is_not_computed_again(flipped):
    def function(left, right):
        scores = F.linear(left, right)
        best = scores.amax(0)
        pair = scores - best, scores == best
        return torch.mul(*pair[:: -1 if flipped else 1]).sum(1)

    graph = traced(function, torch.empty(64, 2), torch.empty(48, 2))
    (product,) = (op for op in graph.ops if op.name == "mm")
    first, second = phases_of(Wide(graph, [product.result], Tiling((64, 48), (0,)), narrow=200))
    assert product.result in first.stored
    assert product not in second.ops


def test_an_accumulating_matmul_does_not_wait_past_a_reader_or_a_write():
    total, x, y, scratch = (Value(name, (8, 8), (8, 1), torch.float32) for name in ("total", "x", "y", "scratch"))
    made = call(aten.clone.default, y, result=scratch)
    read = call(aten.addmm_.default, scratch, x, y, result=scratch.like())
    factor = call(aten.neg.default, read.result, result=x.like())
    adding = call(aten.addmm_.default, total, factor.result, y, result=total.like())
    overwriting = call(aten.exp_.default, factor.result, result=x.like())
    storing = call(aten.copy_.default, x, overwriting.result, result=x.like())
    body = Graph((total, x, y), (made, read, factor, adding, overwriting, storing), ())
    assert with_exact_additions(body, "inductor").ops == body.ops
