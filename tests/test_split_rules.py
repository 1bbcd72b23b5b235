"""Every entry of the sharding table, on every axis that it accepts, against the unsplit op."""

import math

import pytest
import torch

from lowtide.cost.estimate import Model
from lowtide.execute.driver import runnable
from lowtide.graph.ops.table import ENTRIES
from lowtide.graph.validate import validate
from lowtide.lazy.calls import Call, Source, called
from lowtide.lazy.edits import edit_of, edited
from lowtide.lazy.footprints import places_of_rows
from lowtide.options import Options
from lowtide.passes.loops.batch.by_layer import BatchByLayer
from lowtide.passes.loops.batch.region import Seeds
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.region import Phase
from lowtide.passes.loops.tiling import Tiling
from lowtide.proposals import Context
from tests.splitting import one_call, sharded_versions

aten, prims, own = torch.ops.aten, torch.ops.prims, torch.ops.lowtide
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
waves, square = torch.complex(x, y), x @ x.mT + torch.eye(T)
LIKE_X = {"dtype": torch.float64, "device": torch.device("cpu")}


def edit_of_a_sample():
    """A recorded call that doubles one sample of `x`. It keeps its edits alive."""
    base = Source(x, 0).ref
    sample = called(aten.select.int, (base, 0, 1), {}, None, False)
    edit = edit_of(Call(aten.mul_.Tensor, [], (sample, 2.0)), differentiates=False)
    return edited(base, places_of_rows(x, V), [edit], x.device).call


EDIT = edit_of_a_sample()

CALLS = [
    (own.edit_rows.default, x, EDIT.operands[1].call.value, [0]),
    (own.edit_rows_backward.default, y, x, EDIT.operands[1].call.value, [0]),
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
    (aten.max.dim, flags, 1),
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
    (aten._cdist_forward.default, x, real(B, 4, V), 1.0, None),
    (aten._cdist_backward.default, real(B, T, T), x, y, 3.0, torch.cdist(x, y, 3.0)),
    (aten.stack.default, [x, y], 1),
    *((op.default, x, 1) for op in (aten.tril, aten.triu)),
    (aten.repeat.default, x, [2, 1, 3, 1]),
    (aten.unfold.default, x, 1, 2, 1),
    (aten.index_reduce.default, x, 1, below(T, 4), real(B, 4, V), "amax"),
    (aten.lift_fresh.default, x),
    *((op.default, x.abs(), y) for op in (aten.complex, aten.polar)),
    *((op.default, x, y, 0.5) for op in (aten.hardshrink_backward, aten.softshrink_backward)),
    (aten.rrelu_with_noise_backward.default, x, y, y.abs(), 0.1, 0.3, True, False),
    (aten.view_as_real.default, waves),
    (aten.view_as_complex.default, real(B, T, 2)),
    (aten._fft_r2c.default, x, [2], 0, True),
    (aten._fft_c2c.default, waves, [0], 1, True),
    (aten._fft_c2r.default, waves, [1], 2, 8),
    (aten.nanmedian.dim, x, 1),
    (aten.mode.default, x.round(), 1),
    (aten.bucketize.Tensor, x, row.sort().values),
    (aten.searchsorted.Tensor, x.sort().values, real(B, T, 4)),
    (aten.searchsorted.Tensor, row.sort().values, x),
    (aten.addbmm.default, real(4), x, real(B, V, 4)),
    (aten._trilinear.default, matrix, real(4, V, B), real(T, B), [1, 3], [0], [1, 2], [2, 3]),
    *(
        (op.default, square)
        for op in (aten.linalg_inv_ex, aten.linalg_cholesky_ex, aten.cholesky, aten.cholesky_inverse, aten._linalg_det)
    ),
    *((op.default, square) for op in (aten._linalg_slogdet, aten.linalg_lu, aten.linalg_lu_factor_ex)),
    (aten.linalg_matrix_exp.default, square / 9),
    (aten.lu_unpack.default, *torch.linalg.lu_factor(square)),
    (aten.linalg_lu_solve.default, *torch.linalg.lu_factor(square), x),
    (aten.linalg_ldl_factor_ex.default, square),
    (aten.linalg_ldl_solve.default, *torch.linalg.ldl_factor(square), x),
    (aten.linalg_householder_product.default, *torch.geqrf(square)),
    (aten.ormqr.default, *torch.geqrf(square), x),
    (aten.linalg_pinv.atol_rtol_tensor, x),
    *((op.default, x, square) for op in (aten.cholesky_solve, aten.triangular_solve)),
    (aten.linalg_solve_triangular.default, square, x, {"upper": True}),
    *(
        (op.default, *gradient, real(V, B, T).log_softmax(-1), *labels, 0, False)
        for op, gradient in ((own.bounded_ctc_loss, ()), (own.bounded_ctc_loss_backward, (real(B),)))
        for labels in (
            (1 + below(T - 1, B, 3), torch.tensor([7, 5, 6]), torch.tensor([3, 1, 2]), None),
            (1 + below(T - 1, 6), torch.tensor([7, 5, 6]), torch.tensor([3, 1, 2]), torch.tensor([0, 3, 4])),
        )
    ),
]


def with_backward(name, image, *settings, backward=None):
    """A call on images and its backward, whose arguments `backward` makes from the forward's result."""
    forward = getattr(aten, name).default
    result = forward(image, *settings)
    gradient = real(*(result[0] if isinstance(result, tuple) else result).shape)
    rest = backward(result) if backward else (image, *settings)
    return [(forward, image, *settings), (getattr(aten, f"{name}_backward").default, gradient, *rest)]


def resampling(name, rank, *settings):
    image, size = IMAGES[rank], [5] * rank
    return with_backward(name, image, size, *settings, backward=lambda _: (size, list(image.shape), *settings))


def pools(rank):
    image, two, none, one = IMAGES[rank], [2] * rank, [0] * rank, [1] * rank
    window = two, two, none, one, False
    return [
        *with_backward(f"avg_pool{rank}d", image, two, two, none, False, True, None),
        *with_backward(f"_adaptive_avg_pool{rank}d", image, [3] * rank, backward=lambda _: (image,)),
        *with_backward(f"adaptive_max_pool{rank}d", image, [3] * rank, backward=lambda made: (image, made[1])),
        *with_backward(
            f"max_pool{rank}d_with_indices", image, *window, backward=lambda made: (image, *window, made[1])
        ),
    ]


IMAGES = {rank: real(B, 4, *[4] * rank) for rank in (1, 2, 3)}
image, filters, channel, heads = IMAGES[2], real(4, 2, 3, 3), real(4), real(B, 2, T, 8)
WINDOW, GROUPS, bias = ([1, 1], [1, 1], [1, 1], False, [0, 0], 2), (B, 4, 16, 2), {"attn_mask": real(B, 1, T, T)}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
attended = getattr(aten, ATTENTION)(heads, heads.cos(), heads.sin(), **bias)
CALLS += [
    *pools(2),
    *pools(3),
    *(each for rank in (1, 2, 3) for each in resampling(f"upsample_nearest{rank}d", rank)),
    *(each for rank in (1, 2, 3) for each in resampling(f"_upsample_nearest_exact{rank}d", rank)),
    *resampling("upsample_linear1d", 1, False),
    *resampling("upsample_trilinear3d", 3, True),
    *(each for name in ("bilinear", "bicubic") for each in resampling(f"upsample_{name}2d", 2, False)),
    *(each for name in ("bilinear", "bicubic") for each in resampling(f"_upsample_{name}2d_aa", 2, False)),
    *with_backward(
        "convolution", image, filters, channel, *WINDOW, backward=lambda _: (image, filters, [4], *WINDOW, [True] * 3)
    ),
    *with_backward(
        "native_group_norm",
        image,
        channel,
        real(4),
        *GROUPS,
        1e-5,
        backward=lambda made: (image, *made[1:], channel, *GROUPS, [True] * 3),
    ),
    (
        aten.native_batch_norm_backward.default,
        image.cos(),
        image,
        channel,
        real(4),
        channel.abs(),
        None,
        None,
        False,
        1e-5,
        [True] * 3,
    ),
    (aten.convolution.default, real(B, 4, 5, 5), real(2, 4, 4, 4), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
    *(each for rank in (1, 2, 3) for each in with_backward(f"replication_pad{rank}d", IMAGES[rank], [1, 2] * rank)[1:]),
    *(
        each
        for rank, grid in ((2, real(B, 3, 3, 2)), (3, real(B, 2, 3, 3, 3)))
        for each in with_backward(
            f"grid_sampler_{rank}d",
            IMAGES[rank],
            grid,
            0,
            0,
            False,
            backward=lambda _, rank=rank, grid=grid: (IMAGES[rank], grid, 0, 0, False, [True] * 2),
        )
    ),
    (aten.embedding_dense_backward.default, x, below(4, B, T), 4, 1, False),
    (getattr(aten, ATTENTION).default, heads, heads.cos(), heads.sin(), bias),
    (getattr(aten, ATTENTION).default, heads, heads.cos(), heads.sin(), {"attn_mask": real(T, T)}),
    (
        getattr(aten, f"{ATTENTION}_backward").default,
        heads.tanh(),
        heads,
        heads.cos(),
        heads.sin(),
        *attended,
        0.0,
        False,
        bias,
    ),
]
# These exist only on a GPU or in newer versions of torch, or have no defined contents.
UNTESTED = {"_fused_rms_norm", "_fused_rms_norm_backward", "empty"}
UNTESTED |= {f"_upsample_lanczos2d_aa{way}" for way in ("", "_backward")}
UNTESTED |= {
    f"_scaled_dot_product_{x}_attention{way}" for x in ("flash", "efficient", "cudnn") for way in ("", "_backward")
}
# They have the rules of the ops that they stand for, and tests/test_scratch.py compares the two.
UNTESTED |= {"direct_convolution", "direct_convolution_backward"}
# tests/test_parts.py runs these within models.
UNTESTED |= {
    "_native_batch_norm_legit_no_training",
    "_low_memory_max_pool_with_offsets",
    "_low_memory_max_pool_offsets_to_indices",
}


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


def versions_in_parts(graph):
    context, op = Context(Options(executor="aten"), Model("aten", {})), graph.ops[-1]
    for value in (*op.operands, *op.values):
        for dim, extent in enumerate(value.shape):
            batch = BatchByLayer(graph, Seeds(extent, ()))
            if extent > 2 and (placement := batch.place(op, value, Tiling(value.shape, (dim,)))):
                batch.include(op, placement)
                yield dim, with_loops(batch, [Phase([op], list(op.values))], context, rows=2)


def test_an_op_on_parts_gives_what_the_whole_op_gives():
    options, count = Options(executor="aten"), 0
    for example in CALLS:
        graph, tensors = one_call(*example)
        expected = runnable(graph, options)(list(tensors), {})
        for dim, split in () if graph.ops[-1].is_view else versions_in_parts(graph):
            validate(split, graph)
            actual, count = runnable(split, options)(list(tensors), {}), count + 1
            torch.testing.assert_close(
                actual, expected, rtol=1e-11, atol=1e-12, equal_nan=True, msg=f"{example[0]}, {dim}"
            )
    assert count > 2 * len(CALLS)


def test_every_rule_has_an_example():
    assert {name for name, entry in ENTRIES.items() if entry.split} - {
        example[0].overloadpacket.__name__ for example in CALLS
    } == UNTESTED


def test_an_unknown_op_is_not_guessed_at():
    graph, _ = one_call(aten._pdist_forward.default, matrix)
    assert not list(sharded_versions(graph, rows=2))
