"""Categories of the aten ops that have their own kernel and no split rule."""


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They read no elements, or only the one that they return.
NO_INDEXING = _parse_names("""
    _amp_update_scale _assert_async _coalesced _cudnn_init_dropout_state _dimI _dimV
    _efficientzerotensor _empty_affine_quantized _empty_per_channel_affine_quantized _foobar
    _functional_assert_async _fused_sdp_choice _local_scalar_dense _make_dep_token
    _nested_get_jagged_dummy _nested_get_lengths _nested_get_max_seqlen _nested_get_min_seqlen
    _nested_get_offsets _nested_get_ragged_idx _nested_tensor_size _nested_tensor_storage_offsets
    _nested_tensor_strides _nnz _resize_output _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _test_functorch_fallback _test_optional_filled_intlist
    _test_optional_floatlist _test_optional_intlist _use_cudnn_ctc_loss _use_miopen_ctc_loss empty
    empty_quantized empty_strided from_file is_set_to q_per_channel_axis q_per_channel_scales
    q_per_channel_zero_points q_scale q_zero_point qscheme record_stream resize resize_as_sparse set
    sparse_resize sparse_resize_and_clear
""")

# They run on TensorIterator, as do the ops that torch tags as pointwise or as reductions.
TENSOR_ITERATOR = _parse_names("""
    __irshift__ _add_relu _aminmax _dirichlet_grad _fake_quantize_learnable_per_channel_affine
    _fake_quantize_learnable_per_channel_affine_backward _fake_quantize_learnable_per_tensor_affine
    _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _masked_scale _prelu_kernel
    _prelu_kernel_backward _standard_gamma_grad addr binary_cross_entropy
    binary_cross_entropy_backward binomial cauchy complex elu_backward
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask fill flip
    floor_divide geometric glu glu_backward glu_backward_jvp glu_jvp hardshrink_backward
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward hash_tensor huber_loss
    huber_loss_backward index leaky_relu leaky_relu_backward log_normal log_sigmoid_backward
    log_sigmoid_forward masked_select mish_backward mse_loss mse_loss_backward normal polar put
    random renorm smooth_l1_loss smooth_l1_loss_backward softplus_backward softshrink_backward take
    unfold_backward uniform zero
""")

# They index in 64 bits, or test the sizes first and then fall back to plain copies.
INT64_INDEXING = _parse_names("""
    _stack cat eye narrow_copy native_channel_shuffle pixel_shuffle pixel_unshuffle trace
    tril_indices triu_indices
""")

# They do all their indexing in other aten ops, which are checked separately.
DELEGATING = _parse_names("""
    _embedding_bag_backward _native_multi_head_attention _transformer_encoder_layer_fwd addbmm
    channel_shuffle quantized_gru quantized_lstm
""")

# No repair, and no output is many times larger than the largest input.
NO_REPAIR = _parse_names("""
    _coalesce _compute_linear_combination _convert_indices_from_csr_to_coo
    _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _copy_from _copy_from_and_resize
    _cslt_compress _cudnn_attention_backward _cudnn_attention_forward
    _cudnn_attention_forward_no_dropout_inplace _cudnn_ctc_loss _cudnn_rnn_backward
    _cudnn_rnn_flatten_weight _cummax_helper _cummin_helper _dyn_quant_pack_4bit_weight
    _efficient_attention_backward _efficient_attention_forward _fill_mem_eff_dropout_mask
    _flash_attention_backward _flash_attention_forward _flash_attention_forward_no_dropout_inplace
    _fused_moving_avg_obs_fq_helper _grid_sampler_2d_cpu_fallback_backward
    _make_per_channel_quantized_tensor _make_per_tensor_quantized_tensor _mkldnn_reshape
    _mkldnn_transpose _nested_compute_contiguous_strides_offsets _nested_from_padded
    _nested_from_padded_and_nested_example _nested_from_padded_tensor _nested_select_backward
    _nested_sum_backward _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned
    _nested_tensor_softmax_with_shape _padded_dense_to_jagged_forward _philox_key_fold_in
    _philox_normal _philox_randint _philox_uniform _quantize_tensor _quantize_tensor_dual
    _segment_reduce_backward _slow_conv2d_backward _sparse_csr_prod _sparse_csr_sum
    _sparse_log_softmax _sparse_log_softmax_backward_data _sparse_mask_projection
    _sparse_mm_reduce_impl _sparse_mm_reduce_impl_backward _sparse_semi_structured_apply
    _sparse_semi_structured_apply_dense _sparse_semi_structured_tile _sparse_softmax
    _sparse_softmax_backward_data _sparse_sparse_matmul _sparse_sum_backward _spdiags _spsolve
    _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl _to_dense _to_sparse _to_sparse_bsc _to_sparse_bsr
    _to_sparse_csc _to_sparse_csr _to_sparse_semi_structured _triton_multi_head_attention
    _triton_scaled_dot_attention _unique _unique2 _validate_compressed_sparse_indices
    batch_norm_backward_elemt batch_norm_backward_reduce batch_norm_elemt batch_norm_gather_stats
    batch_norm_gather_stats_with_counts batch_norm_stats batch_norm_update_stats bincount
    copy_sparse_to_sparse cudnn_affine_grid_generator_backward dequantize embedding_renorm histogram
    hspmm int_repr isin linalg_lstsq linear_backward lstm_mps_backward matmul_backward
    max_pool2d_backward miopen_ctc_loss miopen_rnn_backward mkldnn_adaptive_avg_pool2d
    mkldnn_adaptive_avg_pool2d_backward mkldnn_linear mkldnn_linear_backward
    mkldnn_linear_backward_input mkldnn_linear_backward_weights mkldnn_max_pool2d
    mkldnn_max_pool2d_backward mkldnn_max_pool3d mkldnn_max_pool3d_backward
    mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight mkldnn_rnn_layer_backward
    mps_convolution_backward mps_convolution_transpose_backward native_norm quantize_per_channel
    quantize_per_tensor quantize_per_tensor_dynamic quantized_batch_norm quantized_max_pool1d
    quantized_max_pool2d quantized_max_pool3d rrelu_with_noise segment_reduce sparse_mask
    sparse_sampled_addmm sspaddmm to_mkldnn to_padded_tensor unique_consecutive unique_dim
    unique_dim_consecutive
""")

# No repair, and an output can be far larger than any input. The same is assumed of unlisted ops.
UNBOUNDED_OUTPUT = _parse_names("""
    _conv_depthwise2d _convert_indices_from_coo_to_csr _cslt_sparse_mm _cslt_sparse_mm_search
    _cudnn_rnn _dyn_quant_matmul_4bit _grid_sampler_2d_cpu_fallback _histogramdd_bin_edges
    _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _jagged_to_padded_dense_forward
    _lstm_mps _mixed_dtypes_linear _mps_convolution _mps_convolution_transpose
    _nnpack_spatial_convolution _philox_key_split _scaled_addmm
    _scaled_dot_product_attention_math_for_mps _scaled_grouped_mm _scaled_grouped_mm_v2
    _scaled_mm_v2 _slow_conv2d_forward _sparse_semi_structured_addmm _sparse_semi_structured_linear
    _sparse_semi_structured_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
    _weight_int4pack_mm_with_scales_and_zeros conv_depthwise3d cudnn_affine_grid_generator
    cudnn_convolution cudnn_convolution_add_relu cudnn_convolution_relu cudnn_convolution_transpose
    miopen_convolution miopen_convolution_add_relu miopen_convolution_relu
    miopen_convolution_transpose miopen_depthwise_convolution miopen_rnn mkldnn_convolution
    mkldnn_rnn_layer nonzero_static randperm repeat_interleave slow_conv3d_forward
    slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d
""")

# Registered as composites, yet they index in their own code or are best repaired as one op.
CHECKED_COMPOSITES = _parse_names("""
    _convolution _fused_rms_norm _grid_sampler_2d_cpu_fallback
    _grid_sampler_2d_cpu_fallback_backward _nnpack_spatial_convolution convolution_backward cummax
    cummax.out cummin cummin.out mkldnn_convolution
""")

# Internal kernels, mapped to the family of the op that calls them.
PUBLIC_NAMES = {
    "_convolution": "convolution",
    "_index_put_impl": "index_put",
    "_logcumsumexp": "logcumsumexp",
    "adaptive_avg_pool2d": "_adaptive_avg_pool2d",
    "adaptive_avg_pool3d": "_adaptive_avg_pool3d",
    "adaptive_avg_pool3d_backward": "_adaptive_avg_pool3d_backward",
}
