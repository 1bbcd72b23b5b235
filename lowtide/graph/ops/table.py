"""The op table. To teach lowtide an op, give it one entry here.

An entry covers every overload of the names that it lists. What the schema and the tags already say is not repeated:
purity, aliasing, and that an overload is pointwise.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

from lowtide.compat.schemas import OWN_NAMESPACES, HigherOrderOperator, OpOverload, declare_purity, traits_of
from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import ADD_PRODUCT
from lowtide.graph.ir import Intrinsic, Op
from lowtide.graph.ops import flops, splits
from lowtide.graph.ops.record import Combiner, Family, Kind, OpInfo, Scratch
from lowtide.graph.ops.whole import STAYS_WHOLE
from lowtide.graph.sizes import Sizes, concrete, evaluate

ENTRIES: dict[str, OpInfo] = {}
_USERS: dict[OpOverload, OpInfo] = {}
_UNKNOWN = OpInfo()
_PLAIN = {Kind.POINTWISE, Kind.REDUCTION, Kind.GATHER, Kind.SCATTER}


@remembered
def info(op: Op) -> OpInfo:
    if isinstance(op.target, Intrinsic):  # not cached by target, which would keep loops and constants alive
        return ENTRIES["addmm_"] if op.target is ADD_PRODUCT else _UNKNOWN
    return info_of(op.target)


def info_of(target: Any) -> OpInfo:
    """The same for whatever an FX node or a dispatch mode calls."""
    return _looked_up(target) if isinstance(target, (OpOverload, HigherOrderOperator)) else _UNKNOWN


@cache
def _looked_up(target: OpOverload | HigherOrderOperator) -> OpInfo:
    if isinstance(target, HigherOrderOperator):
        return replace(ENTRIES.get(target.name(), _UNKNOWN), needs_compiling=True)
    if target.namespace not in OWN_NAMESPACES:  # a user's `sum` is not ATen's
        return _USERS.get(target, _UNKNOWN)
    traits, entry = traits_of(target), ENTRIES.get(name := target.overloadpacket.__name__, _UNKNOWN)
    entry = replace(entry, stays_whole=STAYS_WHOLE.get(name, ""))
    if traits.pointwise or entry.kind is Kind.POINTWISE:  # `max` has pointwise overloads and reducing ones
        entry = replace(entry, kind=Kind.POINTWISE, split=splits.elementwise)
    pure = not (traits.ordered or traits.random or traits.written)
    functional = ENTRIES.get(name.removesuffix("_"), entry)
    can_wait = target.namespace == "aten" and (functional.can_wait or bool({entry.kind, functional.kind} & _PLAIN))
    entry = replace(entry, can_wait=can_wait)
    return replace(entry, pure=pure, needs_compiling=entry.needs_compiling or target.namespace == "inductor")


def set_info(target: OpOverload, record: OpInfo) -> None:
    """Enter a user's op. `lowtide.describe_op` checks the record first."""
    _USERS[target] = record
    declare_purity(target, pure=record.pure)
    _looked_up.cache_clear()


def _op(names: str, kind: Kind = Kind.OPAQUE, **facts: Any) -> None:
    for name in names.split():
        assert name not in ENTRIES, f"{name} has two entries"
        ENTRIES[name] = OpInfo(kind, **facts)


def _alignment_tables(op: Op, sizes: Sizes) -> int:
    """CTC fills one table in forward and two in backward, with a row for each label and blank."""
    scores, targets = op.named["log_probs"], op.named["targets"]
    frames, count, _ = concrete(scores.shape, sizes)
    longest = min(evaluate(targets.shape[-1], sizes), frames)
    return (1 + op.name.endswith("backward")) * count * frames * (2 * longest + 1) * scores.dtype.itemsize


def _spare_rows(op: Op, sizes: Sizes, *, copies: int) -> int:
    """An edit works on a copy of the rows that it changes, and an indexed one on all the rows of its view."""
    *leading, width = concrete(op.result.shape, sizes)
    rows = copies * math.prod(leading) + evaluate(op.named["spare"][0], sizes)
    return rows * width * op.named["rows"].dtype.itemsize


# Autograd's own formulas take the gradient first, and are linear in it.
FIRST = ((0,),)
BOTH = ((0, 1),)
EITHER = ((0,), (1,))
BIAS_AND_EITHER = ((0, 1), (0, 2))
_SIZE = splits.sized_as_result("size")

# Pointwise ops. One that torch tags as such needs an entry only if there is more to say.
_op("zero", can_wait=True)
_op("fill lift_fresh_copy full_like zeros_like ones_like hardswish leaky_relu floor_divide", Kind.POINTWISE)
_op("neg div clone _to_copy convert_element_type", Kind.POINTWISE, linear=FIRST)
_op("add sub rsub", Kind.POINTWISE, linear=BOTH)
_op("mul", Kind.POINTWISE, linear=EITHER)
_op("addcmul", Kind.POINTWISE, linear=BIAS_AND_EITHER)
_op("fma", Kind.POINTWISE, linear=((0, 2), (1, 2)))
_op("where", Kind.POINTWISE, linear=((1, 2),), scratch=Scratch.CONVERTED_OPERANDS)
_op("copy", Kind.POINTWISE, linear=((1,),))
_op("masked_fill", Kind.POINTWISE, linear=((0, 2),))
_op("gelu", Kind.POINTWISE, transcendental=2)
_op("gelu_backward silu_backward softplus_backward", Kind.POINTWISE, linear=FIRST, transcendental=1)
_op(
    "elu_backward mish_backward hardtanh_backward hardswish_backward hardsigmoid_backward leaky_relu_backward"
    " threshold_backward native_dropout_backward",
    Kind.POINTWISE,
    linear=FIRST,
)
_op("sigmoid_backward tanh_backward logit_backward", linear=FIRST)
_op("log_sigmoid_backward", linear=FIRST, transcendental=1)
_op(
    "exp exp_ exp2 exp2_ sigmoid sigmoid_ silu silu_ log log_ log2 log2_ log10 log10_ logspace log_sum_exp",
    transcendental=1,
)
_op(
    "expm1 expm1_ log1p log1p_ logit logit_ xlogy xlogy_ special_xlog1py sin sin_ cos cos_ sinc sinc_ erf erf_ gelu_",
    transcendental=2,
)
_op(
    "logaddexp logaddexp2 log_add_exp softplus special_log_ndtr special_erfcx sinh sinh_ cosh cosh_ tanh tanh_ asin"
    " asin_ acos acos_ asinh asinh_ acosh acosh_ atanh atanh_ erfc erfc_ erfinv erfinv_ erf_inv erfcx",
    transcendental=3,
)
_op("log_sigmoid_forward", transcendental=1, can_wait=True)
_op("complex polar", split=splits.elementwise)
_op("hardshrink_backward softshrink_backward rrelu_with_noise_backward", linear=FIRST, split=splits.elementwise)
_op("native_dropout", scratch=Scratch.CPU_TEMPORARY)
_op("rrelu rrelu_ rrelu_with_noise rrelu_with_noise_ rrelu_with_noise_functional", draws_inside=True)

# Factories.
_op("full zeros ones", Kind.FACTORY, split=splits.elementwise, resize=_SIZE)
_op("scalar_tensor iota arange new_zeros new_ones new_full", Kind.FACTORY)
_op("empty", split=splits.elementwise, resize=_SIZE, uninitialised=True)
_op("empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided", uninitialised=True)

# Views. The sharder splits reshapes itself, since their dimensions do not correspond one to one.
_op("alias detach lift_fresh", split=splits.elementwise)
_op("expand", split=splits.elementwise, resize=_SIZE)
_op("permute", split=splits.permute)
_op("t transpose", split=splits.transpose)
_op("select unbind", split=splits.select)
_op("slice split split_with_sizes", split=splits.along_dim)
_op("unfold", split=splits.unfold)
_op("view_as_real view_as_complex", split=splits.complex_parts)
_op("as_strided as_strided_ as_strided_copy", reads_storage=True)

# Ops that move elements.
_op("cat", linear=FIRST, split=splits.along_dim, aligned=True, direct_out=True, can_wait=True)
_op("stack", linear=FIRST, split=splits.stack, can_wait=True)
_op("tril triu", linear=FIRST, split=splits.leading(2), can_wait=True)
_op("roll", linear=FIRST, split=splits.along_dims, can_wait=True)
_op("flip rev", Kind.GATHER, linear=FIRST, split=splits.along_dims)
_op("repeat", Kind.GATHER, linear=FIRST, split=splits.repeat)
_op("_unsafe_masked_index", Kind.GATHER, linear=FIRST)
_op("gather", Kind.GATHER, linear=FIRST, split=splits.gather, aligned=True, direct_out=True)
_op("index _unsafe_index", Kind.GATHER, linear=FIRST, split=splits.index)
_op("index_select", Kind.GATHER, linear=FIRST, split=splits.index_select, direct_out=True)
_op("embedding", Kind.GATHER, split=splits.embedding, checks_values=True)
_op(
    "embedding_dense_backward",
    linear=FIRST,
    split=splits.embedding_backward,
    scratch=Scratch.CONTIGUOUS_OPERANDS | Scratch.PARTIAL_ROWS,
)
_op("constant_pad_nd", Kind.GATHER, linear=((0, 2),), split=splits.pad)
_op("slice_scatter", Kind.GATHER, linear=BOTH, split=splits.along_dim, aligned=True)
_op("select_scatter", Kind.GATHER, linear=BOTH, split=splits.select_scatter)
_op("diagonal_scatter", linear=BOTH)
_op("as_strided_scatter", linear=BOTH, reads_storage=True)
_ALIGNED: dict[str, Any] = {"kind": Kind.SCATTER, "split": splits.indexed_along_dim, "aligned": True}
_op("scatter", **_ALIGNED, linear=((0, 3),))
_op("scatter_add", **_ALIGNED, linear=((0, 3),), split_into_zeros=splits.summed_along_dim)
_op("scatter_reduce", **_ALIGNED)
_op("index_add", Kind.SCATTER, linear=((0, 3),), split=splits.index_update, split_into_zeros=splits.summed_along_dim)
_op("index_copy index_fill index_reduce", split=splits.index_update, can_wait=True)
_op(
    "index_put _unsafe_index_put",
    Kind.SCATTER,
    linear=((0, 2),),
    split=splits.index_put,
    split_into_zeros=splits.summed_writes,
    scratch=Scratch.SORTED_WRITES,
)
_op("index_put_", Kind.SCATTER, scratch=Scratch.SORTED_WRITES)
_op("_unsafe_masked_index_put_accumulate", Kind.SCATTER, linear=((0, 3),), split_into_zeros=splits.summed_writes)
_op("scatter_ scatter_add_ scatter_reduce_ index_add_", Kind.SCATTER)
_op("edit_rows", split=splits.leading(1), scratch=partial(_spare_rows, copies=1))
_op("edit_rows_backward", linear=FIRST, split=splits.leading(1), scratch=partial(_spare_rows, copies=4))

# Reductions. Those with a combiner can also be split along the dimensions that they reduce.
_op("sum", Kind.REDUCTION, linear=FIRST, split=splits.reduction(Combiner.SUM), direct_out=True)
_op("mean", Kind.REDUCTION, linear=FIRST, split=splits.reduction(), direct_out=True)
_op("amax", Kind.REDUCTION, split=splits.reduction(Combiner.MAX), direct_out=True)
_op("amin", Kind.REDUCTION, split=splits.reduction(Combiner.MIN), direct_out=True)
_op("max any", Kind.REDUCTION, split=splits.reduction(Combiner.MAX))
_op("min all", Kind.REDUCTION, split=splits.reduction(Combiner.MIN))
_op("prod argmax argmin var var_mean linalg_vector_norm", Kind.REDUCTION, split=splits.reduction())
_op("logsumexp", Kind.REDUCTION, split=splits.reduction(), transcendental=1, scratch=Scratch.CPU_TEMPORARY)
_op("prepare_softmax_online", Kind.REDUCTION, transcendental=1, scratch=Scratch.CONTIGUOUS_OPERANDS)
_op("nansum aminmax std std_mean count_nonzero kthvalue median nanmedian mode", split=splits.reduction(), can_wait=True)

# Ops that work along one dimension.
_SOFTMAX: dict[str, Any] = {"split": splits.along_dim, "transcendental": 1, "can_wait": True}
_op("_softmax _log_softmax", **_SOFTMAX, scratch=Scratch.CONTIGUOUS_OPERANDS, direct_out=True)
_op("_safe_softmax", **_SOFTMAX, scratch=Scratch.CONTIGUOUS_OPERANDS | Scratch.MASK)
_op("_log_softmax_backward_data", **_SOFTMAX, linear=FIRST, scratch=Scratch.CONTIGUOUS_OPERANDS, direct_out=True)
_op(
    "_softmax_backward_data",
    **_SOFTMAX,
    linear=FIRST,
    scratch=Scratch.CONTIGUOUS_OPERANDS | Scratch.GPU_TEMPORARY,
    direct_out=True,
)
_op("_masked_softmax", transcendental=1, scratch=Scratch.CONTIGUOUS_OPERANDS)
_op("_masked_softmax_backward", linear=FIRST, transcendental=1, scratch=Scratch.CONTIGUOUS_OPERANDS)
_op("cumsum", linear=FIRST, split=splits.along_dim, scratch=Scratch.CONVERTED_OPERANDS, direct_out=True, can_wait=True)
_op("cumprod", split=splits.along_dim, scratch=Scratch.CONVERTED_OPERANDS, can_wait=True)
_op("logcumsumexp", split=splits.along_dim, transcendental=1, can_wait=True)
_op("_logcumsumexp", transcendental=1)
_op("cummax cummin glu", split=splits.along_dim, can_wait=True)
_op("glu_backward", linear=FIRST, split=splits.along_dim)
_op("sort", split=splits.along_dim, scratch=Scratch.SORTED_ROWS, can_wait=True)
_op("topk", split=splits.along_dim, scratch=Scratch.DIGIT_COUNTS, can_wait=True)
_op("_fft_r2c _fft_c2r _fft_c2c", split=splits.along_dims)
_op("bucketize searchsorted", split=splits.among_sorted)

# Norms.
_op("native_layer_norm _fused_rms_norm", split=splits.norm, scratch=Scratch.CONTIGUOUS_OPERANDS)
_op(
    "native_layer_norm_backward _fused_rms_norm_backward",
    linear=FIRST,
    split=splits.norm,
    scratch=Scratch.CONTIGUOUS_OPERANDS | Scratch.PARTIAL_WEIGHT_GRADIENTS,
    contiguous_statistics=True,
)
_GROUP_NORM: dict[str, Any] = {
    "resize": splits.sized_as_batch,
    "scratch": Scratch.CONTIGUOUS_OPERANDS,
    "keeps_layouts": True,
}
_op("native_group_norm", **_GROUP_NORM, split=splits.samples(1, 3))
_op("native_group_norm_backward", **_GROUP_NORM, linear=FIRST, split=splits.samples(4))
_op(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_no_update"
    " _batch_norm_with_update _batch_norm_with_update_functional cudnn_batch_norm"
    " miopen_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward _batch_norm_impl_index_backward",
    family=Family.BATCH_NORM,
)
_FROZEN: dict[str, Any] = {"family": Family.BATCH_NORM, "split": splits.frozen_batch_norm}
_op("_native_batch_norm_legit_no_training", **_FROZEN)
_op("native_batch_norm_backward", **_FROZEN, linear=FIRST, scratch=Scratch.CPU_TEMPORARY)
_op("batch_norm_backward", linear=FIRST, family=Family.BATCH_NORM)

# Matrix products.
_op("mm bmm", Kind.PRODUCT, linear=EITHER, split=splits.matmul, flops=flops.product, direct_out=True)
_op("addmm baddbmm", Kind.PRODUCT, linear=BIAS_AND_EITHER, split=splits.matmul, flops=flops.product, direct_out=True)
_op("addmm_ baddbmm_", Kind.PRODUCT, flops=flops.product)
_op("mv", linear=EITHER, split=splits.matrix_vector)
_op("dot", linear=EITHER)
_op("addbmm", split=splits.summed_products)
_op("_trilinear", split=splits.trilinear)
_op("_euclidean_dist", split=splits.distances, scratch=Scratch.PADDED_POINTS)
_op("_cdist_forward", split=splits.distances, scratch=Scratch.CONTIGUOUS_OPERANDS)
_op("_cdist_backward", linear=FIRST, split=splits.distances, scratch=Scratch.CONTIGUOUS_OPERANDS)
_op(
    "_int_mm _grouped_mm _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _mm_plus_mm _cslt_sparse_mm"
    " _sparse_semi_structured_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm",
    Kind.HEAVY,
    flops=flops.like_a_product,
)

# Linear algebra on a batch of matrices.
_op(
    "linalg_inv_ex linalg_cholesky_ex cholesky cholesky_inverse _linalg_det _linalg_slogdet linalg_matrix_exp"
    " linalg_lu linalg_lu_factor_ex lu_unpack linalg_ldl_factor_ex linalg_householder_product ormqr linalg_pinv",
    split=splits.leading(2),
)
_op("cholesky_solve linalg_solve_triangular triangular_solve linalg_lu_solve linalg_ldl_solve", split=splits.solving)

# Convolutions and recurrent layers.
_op(
    "convolution direct_convolution",
    Kind.HEAVY,
    linear=((0, 2), (1, 2)),
    split=splits.convolution,
    flops=flops.convolution,
    scratch=Scratch.CONVOLUTION,
)
_op(
    "convolution_backward direct_convolution_backward",
    Kind.HEAVY,
    linear=FIRST,
    split=splits.samples(2),
    flops=flops.convolution_backward,
    scratch=Scratch.CONVOLUTION,
)
_op(
    "_convolution cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu"
    " mkldnn_convolution miopen_convolution miopen_convolution_transpose miopen_depthwise_convolution",
    Kind.HEAVY,
    flops=flops.convolution,
)
_op("lstm rnn_tanh rnn_relu _lstm_mps", draws_inside=True)
_op("_cudnn_rnn_flatten_weight", family=Family.RECURRENT)
_op(
    "mkldnn_rnn_layer _cudnn_rnn miopen_rnn",
    Kind.HEAVY,
    family=Family.RECURRENT,
    flops=flops.like_a_product,
    draws_inside=True,
)
_op(
    "mkldnn_rnn_layer_backward _cudnn_rnn_backward miopen_rnn_backward",
    Kind.HEAVY,
    family=Family.RECURRENT,
    flops=flops.backward_of(flops.like_a_product),
)

# Attention.
_ATTENTION: dict[str, Any] = {"kind": Kind.HEAVY, "family": Family.ATTENTION, "draws_inside": True}
_FORWARD: dict[str, Any] = _ATTENTION | {"flops": flops.attention}
_BACKWARD: dict[str, Any] = _ATTENTION | {"flops": flops.backward_of(flops.attention), "linear": FIRST}
_FUSED_FORWARD: dict[str, Any] = _FORWARD | {"split": splits.attention}
_FUSED_BACKWARD: dict[str, Any] = _BACKWARD | {"split": splits.attention}
_op("_scaled_dot_product_flash_attention_for_cpu", **_FUSED_FORWARD, scratch=Scratch.CPU_ATTENTION)
_op("_scaled_dot_product_flash_attention_for_cpu_backward", **_FUSED_BACKWARD, scratch=Scratch.CPU_ATTENTION)
_op("_scaled_dot_product_efficient_attention", **_FUSED_FORWARD, scratch=Scratch.EFFICIENT_ATTENTION)
_op("_scaled_dot_product_efficient_attention_backward", **_FUSED_BACKWARD, scratch=Scratch.EFFICIENT_ATTENTION_BACKWARD)
_op("_scaled_dot_product_flash_attention_backward", **_FUSED_BACKWARD, scratch=Scratch.FLASH_ATTENTION_BACKWARD)
_op("_scaled_dot_product_cudnn_attention_backward", **_FUSED_BACKWARD, scratch=Scratch.CUDNN_ATTENTION_BACKWARD)
_op("_scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention", **_FUSED_FORWARD)
_op(
    "_scaled_dot_product_attention_math_for_mps"
    " _scaled_dot_product_fused_attention_overrideable _flash_attention_forward _efficient_attention_forward"
    " _cudnn_attention_forward _native_multi_head_attention _flash_attention_forward_no_dropout_inplace"
    " scaled_dot_product_attention _scaled_dot_product_attention_math",
    **_FORWARD,
)
_op("_triton_scaled_dot_attention", **_ATTENTION, flops=flops.like_a_product)
_op(
    "_scaled_dot_product_fused_attention_overrideable_backward _flash_attention_backward _efficient_attention_backward"
    " _cudnn_attention_backward",
    **_BACKWARD,
)
_op("flex_attention", Kind.HEAVY, flops=flops.like_a_product)
_op("flex_attention_backward", Kind.HEAVY, flops=flops.backward_of(flops.like_a_product))

# Tiles in space.
_op("take_tile", Kind.GATHER)
_op("put_tile", Kind.SCATTER)

# Pooling and upsampling.
for _name in (
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d"),
    *("adaptive_max_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices", "fractional_max_pool2d"),
    *("fractional_max_pool3d", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d", "_upsample_nearest_exact1d"),
    *("_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    "_upsample_lanczos2d_aa",
):
    _rule = None if _name.startswith("fractional") else splits.images  # its random samples have a batch of their own
    _resize = splits.sized_as_result("input_size") if "upsample" in _name else None
    _op(_name, split=_rule, scratch=Scratch.CONTIGUOUS_IMAGES)
    _op(f"{_name}_backward", linear=FIRST, split=_rule, resize=_resize, scratch=Scratch.CONTIGUOUS_IMAGES)
_op("grid_sampler_2d grid_sampler_3d", split=splits.images)
_op(
    "grid_sampler_2d_backward grid_sampler_3d_backward replication_pad1d_backward replication_pad2d_backward"
    " replication_pad3d_backward",
    linear=FIRST,
    split=splits.images,
)
_op("max_unpool2d max_unpool3d", scratch=Scratch.CONTIGUOUS_IMAGES)
_LOW_MEMORY: dict[str, Any] = {"split": splits.images, "scratch": Scratch.CONTIGUOUS_IMAGES, "needs_compiling": True}
_op("_low_memory_max_pool_with_offsets", **_LOW_MEMORY)
_op("_low_memory_max_pool_offsets_to_indices", Kind.GATHER, **_LOW_MEMORY)

# Losses, and the remaining derivatives.
_op("bounded_ctc_loss", split=splits.alignments, transcendental=1, scratch=_alignment_tables)
_op("bounded_ctc_loss_backward", linear=FIRST, split=splits.alignments, transcendental=1, scratch=_alignment_tables)
_op("binary_cross_entropy_with_logits", transcendental=1, scratch=Scratch.GPU_TWO_TEMPORARIES, can_wait=True)
_op("mse_loss smooth_l1_loss huber_loss soft_margin_loss", can_wait=True)
_op("nll_loss_forward nll_loss2d_forward binary_cross_entropy", can_wait=True, checks_values=True)
_op(
    "nll_loss_backward nll_loss2d_backward mse_loss_backward huber_loss_backward smooth_l1_loss_backward"
    " soft_margin_loss_backward binary_cross_entropy_backward multi_margin_loss_backward _ctc_loss_backward"
    " multilabel_margin_loss_backward select_backward slice_backward diagonal_backward unfold_backward"
    " masked_scatter_backward _prelu_kernel_backward"
    " reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward"
    " _pdist_backward _embedding_bag_backward _embedding_bag_dense_backward _segment_reduce_backward"
    " _embedding_bag_per_sample_weights_backward _weight_norm_interface_backward _thnn_fused_gru_cell_backward",
    linear=FIRST,
)
