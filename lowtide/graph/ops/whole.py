"""Why an op has no split rule. The report quotes these, and the tests want a rule or a reason for each op they meet."""

from __future__ import annotations

_BY_REASON = {
    "it gives one number, or none": (
        "_local_scalar_dense allclose scalar_tensor sym_numel sym_size sym_storage_offset sym_stride hash_tensor"
        " _linalg_check_errors"
    ),
    "it reads no tensor's rows": "arange empty_permuted empty_strided new_empty_strided _efficientzerotensor",
    "it addresses its operand's storage": "as_strided as_strided_copy as_strided_scatter put",
    "the place of each result depends on all the data before it": (
        "nonzero nonzero_static masked_select masked_scatter masked_scatter_backward repeat_interleave _unique _unique2"
        " unique_consecutive unique_dim"
    ),
    "the data says which rows belong together": (
        "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_per_sample_weights_backward"
        " segment_reduce _segment_reduce_backward"
    ),
    "its bins may depend on all the data": (
        "histc histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors"
    ),
    "its statistics are taken over the whole batch": (
        "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional batch_norm_backward"
        " _batch_norm_with_update_functional cudnn_batch_norm cudnn_batch_norm_backward"
    ),
    "it lists all pairs of rows in one dimension": "_pdist_forward _pdist_backward",
    "its tables are as wide as the longest label": "_ctc_loss _ctc_loss_backward",
    "it may divide by the number of rows": "multi_margin_loss_backward multilabel_margin_loss_backward",
    "its random regions are laid out for the whole batch": (
        "fractional_max_pool2d fractional_max_pool2d_backward fractional_max_pool3d fractional_max_pool3d_backward"
    ),
    "its results' signs depend on the algorithm, which a GPU picks by the size of the batch": (
        "_linalg_eigh _linalg_svd linalg_eig linalg_qr geqrf"
    ),
    "it tells vectors from matrices by their sizes, which a shard would change": "_linalg_solve_ex linalg_lstsq",
    "it works on sparse tensors": (
        "_to_sparse sparse_mask sparse_sampled_addmm _sparse_mm_reduce_impl _sparse_mm_reduce_impl_backward"
    ),
    "its kernel lays out a workspace for the whole batch": (
        "mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward"
    ),
}

STAYS_WHOLE = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
