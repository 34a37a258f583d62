"""The allow list of arguments, and of enumerated values, that the rules and repairs implement.

An argument that a later torch adds can change which axes are independent, or what a repair must
compute. A call that sets one is not chunked, tiled or rerouted.
"""

import re

from .overloads import Arguments, Overload

# Each entry is "op families: argument names", over all overloads and supported torch versions.
_TABLE = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d: output_size
        self
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward: grad_output self
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward: grad_output indices self
    addmm: alpha beta mat1 mat2 out_dtype self
    _addmm_activation: alpha beta mat1 mat2 self use_gelu
    addmv: alpha beta mat self vec
    _amp_foreach_non_finite_check_and_unscale: found_inf inv_scale self
    arange range: end start step
    avg_pool2d avg_pool3d: ceil_mode count_include_pad divisor_override kernel_size padding self
        stride
    avg_pool2d_backward avg_pool3d_backward: ceil_mode count_include_pad divisor_override
        grad_output kernel_size padding self stride
    baddbmm: alpha batch1 batch2 beta out_dtype self
    batch_norm_backward: eps grad_out input output_mask reserve running_mean running_var save_mean
        save_var update weight
    _batch_norm_with_update: bias eps input momentum running_mean running_var weight
    _fused_dropout bernoulli: generator p self
    bmm mm: mat2 out_dtype self
    bucketize: boundaries out_int32 right self
    _cdist_backward: cdist grad grad_output p x1 x2
    _cdist_forward: compute_mode p x1 x2
    cholesky cholesky_inverse: self upper
    _cholesky_solve_helper: A self upper
    col2im: dilation kernel_size output_size padding self stride
    convolution: allow_tf32 benchmark bias cudnn_enabled deterministic dilation groups input
        output_padding padding stride transposed weight
    convolution_backward: bias_sizes dilation grad_output groups input output_mask output_padding
        padding stride transposed weight
    _ctc_loss: blank input_lengths log_probs target_lengths targets zero_infinity
    _ctc_loss_backward: blank grad input_lengths log_alpha log_probs neg_log_likelihood
        target_lengths targets zero_infinity
    cudnn_batch_norm miopen_batch_norm: bias epsilon exponential_average_factor input running_mean
        running_var training weight
    cudnn_batch_norm_backward: epsilon grad_output input reserveSpace running_mean running_var
        save_mean save_var weight
    cudnn_grid_sampler: grid self
    cudnn_grid_sampler_backward: grad_output grid self
    cummax cummin logcumsumexp: dim self
    cumprod cumsum: dim dtype self
    dot: self tensor
    _embedding_bag _embedding_bag_forward_only: include_last_offset indices mode offsets padding_idx
        per_sample_weights scale_grad_by_freq sparse weight
    _embedding_bag_dense_backward: bag_size grad indices maximum_indices mode num_weights offset2bag
        padding_idx per_sample_weights scale_grad_by_freq
    _embedding_bag_per_sample_weights_backward: grad indices mode offset2bag offsets padding_idx
        weight
    embedding_dense_backward: grad_output indices num_weights padding_idx scale_grad_by_freq
    exponential: generator lambd self
    _fft_c2c: dim forward normalization self
    _fft_c2r: dim last_dim_size normalization self
    _fft_r2c: dim normalization onesided self
    fractional_max_pool2d fractional_max_pool3d: kernel_size output_size random_samples self
    fractional_max_pool2d_backward fractional_max_pool3d_backward: grad_output indices kernel_size
        output_size self
    _fused_adagrad: eps found_inf grad_scale grads lr lr_decay maximize self state_steps state_sums
        weight_decay
    _fused_adam _fused_adamw: amsgrad beta1 beta2 eps exp_avg_sqs exp_avgs found_inf grad_scale
        grads lr max_exp_avg_sqs maximize self state_steps weight_decay
    _fused_rms_norm: eps input normalized_shape weight
    _fused_rms_norm_backward: grad_out input normalized_shape output_mask rstd weight
    _fused_sgd: dampening found_inf grad_scale grads is_first_step lr maximize momentum
        momentum_buffer_list nesterov self weight_decay
    gather: dim index self sparse_grad
    _linalg_eigvals geqrf linalg_eig linalg_eigvals linalg_matrix_exp linalg_matrix_sqrth nonzero:
        self
    grid_sampler_2d grid_sampler_3d: align_corners grid input interpolation_mode padding_mode
    grid_sampler_2d_backward grid_sampler_3d_backward: align_corners grad_output grid input
        interpolation_mode output_mask padding_mode
    histc: bins max min self
    im2col: dilation kernel_size padding self stride
    index_add: alpha dim index self source
    index_copy: dim index self source
    index_fill: dim index self value
    index_put: accumulate indices self unsafe values
    index_reduce: dim include_self index reduce self source
    index_select: dim index self
    _int_mm: mat2 self
    kthvalue: dim k keepdim self
    linalg_cholesky_ex: check_errors self upper
    linalg_cross: dim other self
    _linalg_det _linalg_slogdet linalg_polar: A
    _linalg_eigh: A UPLO compute_v
    linalg_householder_product: input tau
    linalg_inv_ex: A check_errors
    linalg_ldl_factor_ex: check_errors hermitian self
    linalg_ldl_solve: B LD hermitian pivots
    linalg_lu: A pivot
    linalg_lu_factor_ex: A check_errors pivot
    linalg_lu_solve: B LU adjoint left pivots
    linalg_qr: A mode
    _linalg_solve_ex: A B check_errors left
    linalg_solve_triangular: B left self unitriangular upper
    _linalg_svd: A compute_uv driver full_matrices
    linspace: end start steps
    _log_softmax _softmax: dim half_to_float self
    _log_softmax_backward_data _softmax_backward_data: dim grad_output input_dtype output
    logspace: base end start steps
    lu_unpack: LU_data LU_pivots unpack_data unpack_pivots
    masked_scatter: mask self source
    _masked_softmax: dim mask mask_type self
    _masked_softmax_backward: dim grad_output mask output
    max_pool2d_with_indices max_pool3d_with_indices: ceil_mode dilation kernel_size padding self
        stride
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward: ceil_mode dilation
        grad_output indices kernel_size padding self stride
    max_unpool2d: indices output_size self
    max_unpool3d: indices output_size padding self stride
    median mode nanmedian: dim keepdim self
    miopen_batch_norm_backward: epsilon grad_output input running_mean running_var save_mean
        save_var weight
    multi_margin_loss: margin p reduction self target weight
    multi_margin_loss_backward: grad_output margin p reduction self target weight
    multilabel_margin_loss_backward: grad_output is_target reduction self target
    multilabel_margin_loss_forward: reduction self target
    multinomial: generator num_samples replacement self
    _native_batch_norm_legit native_batch_norm: bias eps input momentum running_mean running_var
        training weight
    native_batch_norm_backward: eps grad_out input output_mask running_mean running_var save_invstd
        save_mean train weight
    native_dropout: input p train
    native_group_norm: C HxW N bias eps group input weight
    native_group_norm_backward: C HxW N grad_out group input mean output_mask rstd weight
    native_layer_norm: bias eps input normalized_shape weight
    native_layer_norm_backward: bias grad_out input mean normalized_shape output_mask rstd weight
    nll_loss2d_backward nll_loss_backward: grad_output ignore_index reduction self target
        total_weight weight
    nll_loss2d_forward nll_loss_forward: ignore_index reduction self target weight
    ormqr: input2 input3 left self transpose
    _pdist_backward: grad grad_output p pdist self
    _pdist_forward: p self
    _sample_dirichlet _standard_gamma poisson: generator self
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d: padding self
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward:
        grad_output padding self
    roll: dims self shifts
    _scaled_dot_product_cudnn_attention: attn_bias compute_log_sumexp dropout_p is_causal key query
        return_debug_mask scale value
    _scaled_dot_product_cudnn_attention_backward: attn_bias cum_seq_k cum_seq_q dropout_p grad_out
        is_causal key logsumexp max_k max_q out philox_offset philox_seed query scale value
    _scaled_dot_product_efficient_attention: attn_bias compute_log_sumexp dropout_p is_causal key
        query scale value
    _scaled_dot_product_efficient_attention_backward: attn_bias dropout_p grad_input_mask grad_out_
        is_causal key logsumexp out philox_offset philox_seed query scale value
    _scaled_dot_product_flash_attention: dropout_p is_causal key query return_debug_mask scale value
    _scaled_dot_product_flash_attention_backward: cum_seq_k cum_seq_q dropout_p grad_out is_causal
        key logsumexp max_k max_q out philox_offset philox_seed query scale value
    _scaled_dot_product_flash_attention_for_cpu: attn_mask dropout_p is_causal key query scale value
    _scaled_dot_product_flash_attention_for_cpu_backward: attn_mask dropout_p grad_out is_causal key
        logsumexp out query scale value
    _scaled_mm: bias mat2 out_dtype scale_a scale_b scale_result self use_fast_accum
    scatter: dim index reduce self src value
    scatter_add: dim index self src
    scatter_reduce: dim include_self index reduce self src
    searchsorted: out_int32 right self side sorted_sequence sorter
    sort: descending dim self stable
    topk: dim k largest self sorted
    _transform_bias_rescale_qkv: num_heads qkv qkv_bias
    triangular_solve: A self transpose unitriangular upper
    tril triu: diagonal self
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa upsample_bicubic2d
        upsample_bilinear2d: align_corners output_size scales_h scales_w self
    _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward _upsample_lanczos2d_aa_backward
        upsample_bicubic2d_backward upsample_bilinear2d_backward: align_corners grad_output
        input_size output_size scales_h scales_w
    _upsample_inter_area2d _upsample_nearest_exact2d upsample_nearest2d: output_size scales_h
        scales_w self
    upsample_linear1d: align_corners output_size scales self
    upsample_linear1d_backward: align_corners grad_output input_size output_size scales
    _upsample_nearest_exact1d upsample_nearest1d: output_size scales self
    _upsample_nearest_exact1d_backward upsample_nearest1d_backward: grad_output input_size
        output_size scales
    _upsample_nearest_exact2d_backward upsample_nearest2d_backward: grad_output input_size
        output_size scales_h scales_w
    _upsample_nearest_exact3d upsample_nearest3d: output_size scales_d scales_h scales_w self
    _upsample_nearest_exact3d_backward upsample_nearest3d_backward: grad_output input_size
        output_size scales_d scales_h scales_w
    upsample_trilinear3d: align_corners output_size scales_d scales_h scales_w self
    upsample_trilinear3d_backward: align_corners grad_output input_size output_size scales_d
        scales_h scales_w
    vdot: other self
    _weight_int8pack_mm: mat2 scales self
    _weight_norm_interface: dim g v
    _weight_norm_interface_backward: dim grad_w saved_g saved_norms saved_v
"""
KNOWN_ARGUMENTS = {
    family: frozenset(names.split())
    for families, names in (entry.split(":") for entry in re.split(r"\n {4}(?! )", _TABLE)[1:])
    for family in families.split()
}
_KNOWN_VALUES = {
    "interpolation_mode": (0, 1, 2),
    "mode": (0, 1, 2, "reduced", "complete", "r"),
    "padding_mode": (0, 1, 2),
    "reduce": ("add", "multiply", "sum", "prod", "mean", "amax", "amin", "max", "min"),
    "reduction": (0, 1, 2),
}


def find_unknown_arguments(overload: Overload, arguments: Arguments) -> list[str]:
    """Return the unlisted arguments that are not at their default, and those of unlisted value."""
    known_names = KNOWN_ARGUMENTS.get(overload.family, frozenset())

    def is_known(name: str) -> bool:
        if name not in known_names:
            return overload.is_default(name, arguments[name])
        return name not in _KNOWN_VALUES or arguments[name] in _KNOWN_VALUES[name]

    return [name for name in overload.parameters if not is_known(name)]
