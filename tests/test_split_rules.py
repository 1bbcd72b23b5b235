"""Every entry of the sharding table, on every axis that it accepts, against the unsplit op."""

import math

import pytest
import torch

from lowtide.compat.symbolic import Scope
from lowtide.cost.estimate import Model
from lowtide.execute.driver import runnable
from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Value, call, map_leaves
from lowtide.graph.ops.table import ENTRIES
from lowtide.graph.validate import validate
from lowtide.options import Options
from lowtide.passes.shard.attempt import splits_of
from lowtide.passes.shard.loops import with_loops
from lowtide.passes.shard.opening import opened
from lowtide.passes.shard.phases import phases_of
from lowtide.passes.shard.region import Region
from lowtide.proposals import Context

aten, prims = torch.ops.aten, torch.ops.prims
GENERATOR = torch.Generator().manual_seed(0)
B, T, V = 3, 5, 7


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=GENERATOR)


def below(limit, *shape):
    return torch.randint(limit, shape, generator=GENERATOR)


def distinct(*shape):
    """Indices along the last dimension, of V, that never repeat."""
    return real(*shape[:-1], V).argsort(-1)[..., : shape[-1]].contiguous()


x, y, flags = real(B, T, V), real(B, T, V), real(B, T, V) > 0
matrix, row, column = real(T, V), real(V), real(B, T, 1)
LIKE_X = {"dtype": torch.float64, "device": torch.device("cpu")}

CALLS = [
    (aten.add.Tensor, x, row),
    (aten.add.Tensor, x, real(T, 1)),
    (aten.mul.Tensor, real(B, 1, V), real(1, T, V)),
    (aten.mul.Tensor, x.transpose(0, 1), real(T, B, 1)),
    (aten.where.self, flags, x, real()),
    (aten.lerp.Tensor, x, y, column),
    (aten.gelu_backward.default, x, y),
    (aten.masked_fill.Scalar, x, flags[0], -math.inf),
    (aten.eq.Tensor, torch.arange(V), below(V, B, T, 1)),
    (aten._to_copy.default, x, {"dtype": torch.float32}),
    (aten.expand.default, column, [B, T, V]),
    (aten.expand.default, row, [B, T, V]),
    (aten.alias.default, x),
    (aten.detach.default, x),
    (aten.full.default, [B, T, V], 2.5, LIKE_X),
    (aten.zeros.default, [B, T], LIKE_X),
    (aten.ones.default, [B, T], LIKE_X),
    (aten.full_like.default, x, 3),
    (aten.view.default, x, [B * T, V]),
    (aten.view.default, real(B * T, V), [B, T, 1, V]),
    (aten.unsqueeze.default, x, 1),
    (aten.squeeze.dim, column, 2),
    (aten.permute.default, x, [2, 0, 1]),
    (aten.t.default, matrix),
    (aten.transpose.int, x, -1, 0),
    (aten.select.int, x, 1, 2),
    (aten.unbind.int, x, 0),
    (aten.select_scatter.default, x, real(B, V), 1, -1),
    (aten.slice.Tensor, x, 2, 1, 6, 2),
    (aten.slice.Tensor, x, 1, 0, -1),
    (aten.slice.Tensor, x, 1, -3, None),
    (aten.slice_scatter.default, x, real(B, T - 2, V), 1, 1, -1),
    (aten.split.Tensor, x, 3, 2),
    (aten.split_with_sizes.default, x, [1, 4], 1),
    (aten.cat.default, [x, column], -1),
    (aten.constant_pad_nd.default, x, [0, 0, 1, 2], 0.5),
    (aten.flip.default, x, [1]),
    (prims.rev.default, x, [2]),
    (aten.roll.default, x, [1], [2]),
    *((op.default, x, dim, False) for op in (aten._softmax, aten._log_softmax) for dim in (0, -1)),
    (aten._safe_softmax.default, x, -1),
    (aten._softmax_backward_data.default, x, y.softmax(1), 1, torch.float64),
    (aten._log_softmax_backward_data.default, x, y.log_softmax(-1), -1, torch.float64),
    *((op.default, x, 1) for op in (aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.cummax, aten.cummin, aten.sort)),
    (aten.topk.default, x, 2),
    (aten.glu.default, real(B, T, 6), -1),
    (aten.glu_backward.default, real(B, T, 3), real(B, T, 6), -1),
    (aten.gather.default, x, 2, below(V, B, T, 2)),
    (aten.gather.default, x, 2, below(V, B, T - 1, 2)),
    (aten.scatter.value, x, 2, distinct(B, T, 2), 0.9),
    (aten.scatter.src, x, 2, distinct(B, T, 2), real(B, T, 2)),
    (aten.scatter_add.default, x, -1, below(V, B, T, 9), real(B, T, 9)),
    (aten.scatter_reduce.two, x, -1, below(V, B, T, 9), real(B, T, 9), "amax"),
    (aten.index_select.default, x, 1, below(T, 4)),
    (aten.index_add.default, x, 1, below(T, 4), real(B, 4, V)),
    (aten.index_copy.default, x, 2, distinct(2), real(B, T, 2)),
    (aten.index_fill.int_Scalar, x, 2, below(V, 2), 0.0),
    (aten.embedding.default, matrix, below(T, B, 4)),
    (aten.index.Tensor, x, [None, below(T, 4, 2)]),
    (aten.index.Tensor, x, [below(B, 4, 1), None, below(V, 2)]),
    (aten.index.Tensor, x, [below(B, 4, 1), below(T, 6) - T, below(V, 4, 6)]),
    (aten._unsafe_index.Tensor, matrix, [torch.arange(T), below(V, T)]),
    (aten.index_put.default, x, [None, None, distinct(2)], real(T, 2)),
    (aten.index_put.default, matrix, [torch.arange(T), below(V, T)], real(T)),
    (aten.index_put.default, x, [below(B, 9), below(T, 9), below(V, 9)], real(9), True),
    (aten._unsafe_index_put.default, matrix, [below(T, 9), below(V, 9)], real(), True),
    (aten.mm.default, matrix, real(V, 4)),
    (aten.addmm.default, real(4), matrix, real(V, 4), {"beta": 0.5}),
    (aten.addmm.default, real(T, 1), matrix, real(V, 4)),
    (aten.bmm.default, x, real(B, V, 4)),
    (aten.baddbmm.default, real(T, 4), x, real(B, V, 4)),
    (aten.mv.default, matrix, row),
    (aten.sum.default, x),
    (aten.sum.default, flags),
    *((aten.sum.dim_IntList, x, dims, keep) for dims in ([0], [0, 1], [-1], []) for keep in (False, True)),
    (aten.nansum.default, x, [1]),
    (aten.mean.default, x),
    (aten.mean.dim, x, [0, 2]),
    (aten.prod.dim_int, x, 1),
    (aten.amax.default, x, [0], True),
    (aten.amin.default, below(100, B, T, V), [1]),
    (aten.aminmax.default, x, {"dim": 1}),
    (aten.max.default, x),
    (aten.max.dim, x, 1),
    (aten.min.dim, x, 0, True),
    (aten.argmax.default, x.round(), 1),
    (aten.argmin.default, x.masked_fill(y > 1, math.nan), 0, True),
    (aten.any.dim, x > 1, 1),
    (aten.all.dim, x > -1, 0),
    (aten.logsumexp.default, x, [0]),
    (aten.linalg_vector_norm.default, x, 2, [1], True),
    *((op.correction, x, [-1]) for op in (aten.var, aten.var_mean, aten.std, aten.std_mean)),
    (aten.count_nonzero.dim_IntList, flags, [2]),
    (aten.kthvalue.default, x, 2, 2),
    (aten.median.dim, x, 2),
    (aten.native_layer_norm.default, x, [V], row, real(V), 1e-5),
    (aten.native_layer_norm_backward.default, y, x, [V], column, column.abs(), row, real(V), [True] * 3),
    (aten.diagonal_copy.default, real(T, T)),
    (aten.diagonal_scatter.default, real(T, T), real(T)),
    (aten._euclidean_dist.default, matrix, real(4, V)),
]
# These exist only on a GPU, or have no defined contents.
UNTESTED = {"_fused_rms_norm", "_fused_rms_norm_backward", "empty"}


def one_call(target, *args):
    """A graph of one op. Each operand passes through a clone, since a region grows from computed values."""
    args, kwargs = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})
    inputs, tensors, builder = [], [], Builder(Scope({}))

    def computed(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        inputs.append(Value(f"input{len(inputs)}", tuple(leaf.shape), leaf.stride(), leaf.dtype))
        builder.ops.append(call(aten.clone.default, inputs[-1], result=inputs[-1].like()))
        return builder.ops[-1].result

    results = builder.trace(lambda args: target(*args, **kwargs), map_leaves(args, computed))
    outputs = tuple(results) if isinstance(results, (list, tuple)) else (results,)
    return Graph(tuple(inputs), tuple(builder.ops), outputs), tensors


def sharded_versions(graph, rows):
    context = Context(Options(executor="aten", shard_size=rows), Model("aten", {}))
    op = graph.ops[-1]
    for seed in (*op.operands, *op.values):
        for split in splits_of(seed.shape):
            region = Region(graph, [seed], split, narrow=math.inf)
            if op in region.placements:
                yield split, with_loops(region, phases_of(region), context)
            elif (parts := opened(graph, [op], context)) is not graph and seed in parts.producer:
                region = Region(parts, [seed], split, narrow=1)
                yield split, with_loops(region, phases_of(region), context)


@pytest.mark.parametrize("example", CALLS, ids=lambda example: str(example[0]))
def test_a_split_op_gives_what_the_whole_op_gives(example):
    graph, tensors = one_call(*example)
    options = Options(executor="aten")
    expected = runnable(graph, options)(list(tensors), {})
    versions = list(sharded_versions(graph, rows=2))
    assert versions, "no axis of this op can be split"
    for split, sharded in versions:
        validate(sharded, graph)
        actual = runnable(sharded, options)(list(tensors), {})
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-12, equal_nan=True, msg=f"along {split}")


def test_every_rule_has_an_example():
    assert {name for name, entry in ENTRIES.items() if entry.split} - {
        example[0].overloadpacket.__name__ for example in CALLS
    } == UNTESTED


def test_an_unknown_op_is_not_guessed_at():
    graph, _ = one_call(aten.linalg_matrix_exp.default, real(T, T))
    assert not list(sharded_versions(graph, rows=2))
