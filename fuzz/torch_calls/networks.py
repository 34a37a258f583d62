"""Norms, losses and attention."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from fuzz.torch_calls.op_call import OpCall, aten
from fuzz.torch_calls.sampler import (
    FLOATS,
    FULL_FLOATS,
    HALVES,
    INDEX_DTYPES,
    Sampler,
    make_contiguous_spec,
)

_EPSILONS = (1e-5, 1e-3, 0.1)


def _draw_norm_dtypes(sampler: Sampler) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtype of the input, and that of the parameters."""
    dtype = sampler.choice(FLOATS)
    return dtype, torch.float32 if dtype in HALVES and sampler.draw_bool() else dtype


def fused_rms_norm(*args: Any) -> Any:
    with torch.inference_mode():  # In other modes, the CPU decomposes it above the guard.
        return aten._fused_rms_norm(*args)


def generate_row_norm(sampler: Sampler) -> OpCall:
    shape = sampler.draw_shape(sampler.randint(1, 4))
    dtype, weight_dtype = _draw_norm_dtypes(sampler)
    row, x = shape[sampler.randrange(len(shape)) :], sampler.draw_tensor(shape, dtype)
    weight, bias = (sampler.draw_optional(row, weight_dtype) for _ in range(2))
    if sampler.draw_bool(0.25):
        args = [x, row, weight, sampler.choice([None, *_EPSILONS])]
        return OpCall(fused_rms_norm, args, is_differentiable=False)
    return OpCall(aten.native_layer_norm.default, [x, row, weight, bias, sampler.choice(_EPSILONS)])


def generate_group_norm(sampler: Sampler) -> OpCall:
    groups, (dtype, weight_dtype) = sampler.randint(1, 3), _draw_norm_dtypes(sampler)
    channels, plane = groups * sampler.randint(1, 3), sampler.draw_shape(sampler.randint(0, 3), 30)
    x = sampler.draw_tensor([sampler.draw_length(4), channels, *plane], dtype)
    weight, bias = (sampler.draw_optional([channels], weight_dtype) for _ in range(2))
    epsilon = sampler.choice(_EPSILONS)
    if sampler.draw_bool():  # The kernel's own op also returns the statistics.
        sizes = len(x.values), channels, prod(plane), groups
        args = [make_contiguous_spec(x.values), weight, bias, *sizes, epsilon]
        return OpCall(aten.native_group_norm.default, args)
    return OpCall(aten.group_norm.default, [x, groups, weight, bias, epsilon])


def generate_batch_norm(sampler: Sampler) -> OpCall:
    shape = [max(length, 1) for length in sampler.draw_shape(sampler.randint(2, 5))]
    shape[0] += prod(shape) == shape[1]  # Training requires two values for each channel.
    dtype, weight_dtype = _draw_norm_dtypes(sampler)
    name = sampler.choice(["native_batch_norm"] * 3 + ["_native_batch_norm_legit", "with_update"])
    training = name == "with_update" or sampler.draw_bool()
    parameters = [sampler.draw_optional(shape[1:2], weight_dtype) for _ in range(2)]
    has_statistics = not training or name != "native_batch_norm" or sampler.draw_bool(0.7)
    for _ in range(2):
        values = sampler.draw_uniform(shape[1:2], weight_dtype) + 0.5
        statistic = sampler.draw_layout(values, is_differentiable=False)
        parameters.append(statistic if has_statistics else None)
    args = [sampler.draw_tensor(shape, dtype), *parameters]
    options = [sampler.choice([0, 0.1, 1]), sampler.choice(_EPSILONS)]
    if name == "with_update":
        return OpCall(aten._batch_norm_with_update.default, [*args, *options])
    return OpCall(getattr(aten, name).default, [*args, training, *options])


def generate_weight_norm(sampler: Sampler) -> OpCall:
    shape = [max(length, 1) for length in sampler.draw_shape(sampler.randint(2, 4))]
    axis, dtype = sampler.choice([0, len(shape) - 1]), sampler.choice(FLOATS)
    shapes = shape, [length if i == axis else 1 for i, length in enumerate(shape)]
    # The kernel reads both tensors as contiguous, which `torch._weight_norm` ensures.
    values = (sampler.add_non_finite(sampler.draw_values(shape, dtype)) for shape in shapes)
    return OpCall(aten._weight_norm_interface.default, [*map(make_contiguous_spec, values), axis])


def generate_nll_loss(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(sampler.choice([1, 2, 2, 2, 4, 4])), sampler.choice(FLOATS)
    classes = shape[len(shape) > 1]
    ignored = sampler.choice([-100, 0, classes])
    targets = sampler.draw_indices(shape[:1] + shape[2:] if len(shape) > 1 else [], classes)
    targets.masked_fill_(sampler.draw_uniform(targets.shape, torch.float32) < 0.1, ignored)
    if len(shape) < 4 and 0 <= ignored < 256 and classes < 256 and sampler.draw_bool(0.2):
        targets = targets.to(torch.uint8)
    weights = (sampler.draw_uniform([classes], dtype) * 4).round() / 2
    args = [
        sampler.draw_tensor(shape, dtype),
        sampler.draw_layout(targets),
        sampler.choice([None, sampler.draw_layout(weights, is_differentiable=False)]),
        sampler.randrange(3),
        ignored,
    ]
    op = aten.nll_loss2d_forward if len(shape) == 4 else aten.nll_loss_forward
    return OpCall(op.default, args)


def generate_margin_loss(sampler: Sampler) -> OpCall:
    shape, dtype = sampler.draw_shape(sampler.choice([1, 2, 2, 2, 2])), sampler.choice(FULL_FLOATS)
    x, reduction = sampler.draw_tensor(shape, dtype), sampler.randrange(3)
    if sampler.draw_bool():
        labels = sampler.draw_layout(sampler.draw_indices(shape, shape[-1], -1))
        return OpCall(aten.multilabel_margin_loss_forward.default, [x, labels, reduction])
    targets = sampler.draw_layout(sampler.draw_indices(shape[:-1], shape[-1]))
    weights = sampler.draw_layout(sampler.draw_uniform(shape[-1:], dtype), is_differentiable=False)
    options = sampler.randint(1, 2), sampler.choice([1, 0.3]), sampler.choice([None, weights])
    return OpCall(aten.multi_margin_loss.default, [x, targets, *options, reduction])


def _canonicalize_ctc(args: list[Any], outputs: list[Tensor]) -> list[Tensor]:
    """`log_alpha` is uninitialized beyond each sequence's input and target lengths."""
    losses, log_alpha = outputs
    input_lengths, target_lengths = (
        torch.as_tensor(lengths)[:, None, None] for lengths in args[2:4]
    )
    steps, states = (torch.arange(length) for length in log_alpha.shape[1:])
    is_written = (steps[:, None] < input_lengths) & (states <= 2 * target_lengths)
    return [losses, log_alpha.where(is_written, 0)]


def generate_ctc_loss(sampler: Sampler) -> OpCall:
    steps, batch, classes = sampler.randint(1, 6), sampler.randint(1, 10), sampler.randint(2, 5)
    scores = sampler.draw_values([steps, batch, classes], sampler.choice(FULL_FLOATS))
    lengths = sampler.draw_ints(batch, 1, steps), sampler.draw_ints(batch, 0, 3)
    shape = sampler.choice([[sum(lengths[1])], [batch, max(lengths[1]) + sampler.randrange(2)]])
    blank = sampler.choice([0, classes - 1])
    targets = sampler.draw_indices(shape, classes - 1) + (blank == 0)
    args: list[Any] = [
        sampler.draw_layout(sampler.add_non_finite(scores.log_softmax(2))),
        sampler.draw_layout(targets.to(sampler.choice(INDEX_DTYPES))),
    ]
    has_tensor_lengths = sampler.draw_bool()
    args += [sampler.draw_layout(torch.tensor(n)) if has_tensor_lengths else n for n in lengths]
    op = aten._ctc_loss.Tensor if has_tensor_lengths else aten._ctc_loss.default
    return OpCall(op, [*args, blank, sampler.draw_bool()], canonicalize=_canonicalize_ctc)


def generate_attention(sampler: Sampler) -> OpCall:
    batch, key_heads, depth = sampler.randint(1, 3), sampler.randint(1, 2), sampler.randint(1, 5)
    heads, dtype = key_heads * sampler.choice([1, 1, 2]), sampler.choice(FLOATS)
    queries, keys = sampler.draw_length(8), sampler.draw_length(8)
    shapes = [batch, heads, queries, depth], *[[batch, key_heads, keys, depth]] * 2
    options: dict[str, Any] = {
        "is_causal": sampler.draw_bool(0.3),
        "scale": sampler.choice([None, 0.3, 1.0]),
        "enable_gqa": heads != key_heads,
    }
    if not options["is_causal"] and sampler.draw_bool(0.6):
        full_shape = [batch, heads, queries, keys][sampler.choice([0, 0, 2]) :]
        shape = [1 if sampler.draw_bool(0.3) else length for length in full_shape]
        mask = sampler.draw_uniform(shape, torch.float32) < 0.7
        if sampler.draw_bool():
            mask = sampler.draw_values(shape, dtype).where(mask, -torch.inf)
        options["attn_mask"] = sampler.draw_layout(mask, True, is_differentiable=False)
    args = [sampler.draw_tensor(shape, dtype) for shape in shapes]
    mask_dtype = options["attn_mask"].values.dtype if "attn_mask" in options else dtype
    if queries and keys and mask_dtype == dtype and sampler.draw_bool(0.3):
        del options["enable_gqa"]  # The kernel's own op also returns the log-sum-exp.
        return OpCall(aten._scaled_dot_product_flash_attention_for_cpu.default, args, options)
    return OpCall(aten.scaled_dot_product_attention.default, args, options)


def generate_transformer_op(sampler: Sampler) -> OpCall:
    dtype, batch, length = sampler.choice(FLOATS), sampler.randint(1, 6), sampler.randint(1, 6)
    heads = sampler.randint(1, 3)
    if sampler.draw_bool(0.3):
        width = 3 * heads * sampler.randint(1, 3)
        args = [sampler.draw_tensor(shape, dtype) for shape in ([batch, length, width], [width])]
        op = aten._transform_bias_rescale_qkv.default
        return OpCall(op, [*args, heads], is_differentiable=False)
    shape, mask_type = [batch, heads, length, length], sampler.randrange(3)
    mask = sampler.draw_tensor([[length, length], [batch, length], shape][mask_type], torch.bool)
    axis = sampler.draw_axis(shape) if mask_type == 2 else sampler.choice([3, None])
    args = [sampler.draw_tensor(shape, dtype), mask]
    op = aten._masked_softmax.default
    return OpCall(op, [*args, axis, mask_type], is_differentiable=mask_type == 2)


GENERATOR_WEIGHTS = {
    generate_row_norm: 4,
    generate_group_norm: 2,
    generate_batch_norm: 4,
    generate_weight_norm: 1,
    generate_nll_loss: 3,
    generate_margin_loss: 2,
    generate_ctc_loss: 1,
    generate_attention: 3,
    generate_transformer_op: 1,
}
