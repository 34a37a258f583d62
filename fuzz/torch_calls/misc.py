"""Ops along rows, factories, random ops and ops on lists of tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuzz.torch_calls.op_call import OpCall, aten
from fuzz.torch_calls.sampler import (
    ALL_DTYPES,
    COMPLEX,
    FLOATS,
    FULL_FLOATS,
    HALVES,
    NUMBERS,
    REALS,
    Sampler,
    TensorSpec,
    make_contiguous_spec,
)


def generate_softmax(sampler: Sampler) -> OpCall:
    shape, op = sampler.draw_shape(), sampler.choice([aten._softmax, aten._log_softmax])
    x = sampler.draw_tensor(shape, sampler.choice(FLOATS))
    return OpCall(op.default, [x, sampler.draw_axis(shape), False])


def generate_scan(sampler: Sampler) -> OpCall:
    name = sampler.choice(["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"])
    has_indices, shape = name in ("cummax", "cummin"), sampler.draw_shape()
    dtypes = (*REALS, torch.bool) if has_indices else ALL_DTYPES
    dtype = sampler.choice((*FLOATS, *COMPLEX) if name == "logcumsumexp" else dtypes)
    x = sampler.draw_tensor(shape, dtype, ties=sampler.draw_bool(0.3))
    options = {}
    if name in ("cumsum", "cumprod") and sampler.draw_bool(0.3):
        options["dtype"] = sampler.choice(NUMBERS if not dtype.is_floating_point else FLOATS)
    return OpCall(getattr(aten, name).default, [x, sampler.draw_axis(shape)], options, has_indices)


def _canonicalize_selection(
    axis: int, is_ordered: bool, args: list[Any], outputs: list[Tensor]
) -> list[Tensor]:
    """Replace the indices by the values that they select, as ties may resolve either way."""
    x, values, indices = torch.atleast_1d(args[0], *outputs)
    if indices.dim() < x.dim():
        values, indices = values.unsqueeze(axis), indices.unsqueeze(axis)
    assert indices.sort(axis)[0].diff(dim=axis).all(), "an index is repeated"
    results = [values, x.gather(axis, indices)]
    return results if is_ordered else [result.sort(axis)[0] for result in results]


def generate_selection(sampler: Sampler) -> OpCall:
    name = sampler.choice(
        ["sort", "sort", "topk", "topk", "kthvalue", "median", "nanmedian", "mode"]
    )
    shape = sampler.draw_shape()
    dtype = sampler.choice([*REALS, *[torch.bool, torch.uint16] * (name == "sort")])
    axis, x = sampler.draw_axis(shape), sampler.draw_tensor(shape, dtype, sampler.draw_bool())
    length, flag = shape[axis] if shape else 1, sampler.draw_bool()
    call = OpCall(aten.mode.default, [x, axis, flag], is_exact=True)
    if name == "sort":
        stable = sampler.choice([None, False, True])
        call.op, call.args = aten.sort.stable, [x]
        call.kwargs = {"stable": stable, "dim": axis, "descending": flag}
        if stable:
            return call
    elif name == "topk":
        k = sampler.randint(0, length)
        call.op, call.args = aten.topk.default, [x, k, axis, flag, sampler.draw_bool(0.7)]
    elif name == "kthvalue":
        call.op, call.args = aten.kthvalue.default, [x, sampler.randint(1, length or 1), axis, flag]
    elif name != "mode":
        if sampler.draw_bool(0.1):
            return OpCall(getattr(aten, name).default, [x], is_exact=True)
        call.op = getattr(aten, name).dim
    is_ordered = name != "topk" or call.args[-1]
    call.canonicalize = partial(_canonicalize_selection, axis, is_ordered)
    has_ties = x.values.unique().numel() < x.values.numel() or 0 in x.strides
    call.is_differentiable = is_ordered and not has_ties and not x.values.isnan().any()
    return call


def generate_fft(sampler: Sampler) -> OpCall:
    shape = [max(length, 1) for length in sampler.draw_shape(sampler.randint(2, 4))]
    axes = sampler.sample(range(len(shape)), sampler.choice([1, 1, 2]))
    kind, normalization = sampler.choice(["c2c", "r2c", "c2r"]), sampler.randrange(3)
    dtype = sampler.choice(FULL_FLOATS if kind == "r2c" else COMPLEX)
    if kind == "c2r":  # The result is specified only for a Hermitian input.
        spectrum = torch.fft.rfftn(sampler.draw_values(shape, dtype.to_real()), dim=axes)
        args = [sampler.draw_layout(spectrum), axes, normalization, shape[axes[-1]]]
    else:
        args = [sampler.draw_tensor(shape, dtype), axes, normalization, sampler.draw_bool()]
    return OpCall(getattr(aten, f"_fft_{kind}").default, args)


def generate_rearrangement(sampler: Sampler) -> OpCall:
    name, dtype = sampler.choice(["roll", "tril", "triu"]), sampler.choice(ALL_DTYPES)
    if name == "roll":
        shape = sampler.draw_shape()
        axes = [sampler.draw_axis(shape) for _ in range(sampler.randint(0, len(shape)))]
        options = [sampler.draw_ints(max(len(axes), 1), -20, 20), axes]
        args: list[Any] = [sampler.draw_tensor(shape, dtype), *options]
    else:
        shape = sampler.draw_shape(sampler.randint(2, 4))
        args = [sampler.draw_tensor(shape, dtype), sampler.randint(-8, 8)]
    return OpCall(getattr(aten, name).default, args, is_exact=True)


def generate_histogram(sampler: Sampler) -> OpCall:
    x = sampler.draw_tensor(sampler.draw_shape(), sampler.choice(FLOATS), sampler.draw_bool())
    bounds = sampler.choice([(-2, 2), (-0.5, 1.25), (0, 3), (0, 0)])
    args = [x, sampler.randint(1, 12), *bounds]
    return OpCall(aten.histc.default, args, is_exact=True, is_differentiable=False)


def generate_range(sampler: Sampler) -> OpCall:
    name = sampler.choice(["arange", "arange", "range", "linspace", "logspace"])
    count = sampler.draw_length(120)
    dtype = sampler.choice([None, None, *(NUMBERS if "space" in name else REALS)])
    start = sampler.choice([0, 3, -7, 0.5, -1.3])
    if "space" in name:
        args = [start, sampler.choice([0, 2, -1.5, 4]), count]
        args += [sampler.choice([2, 0.5, 1.5])] * (name == "logspace")
        op = getattr(aten, name).default
    else:
        step = sampler.choice([1, 1, 2, -3, 0.1, 0.25, -0.7, 1.5])
        args = [start, start + step * count + sampler.choice([0, step // 2]), step]
        op = aten.arange.start_step if name == "arange" else aten.range.step
    return OpCall(op, args, {"dtype": dtype})


def _canonicalize_dropout(args: list[Any], outputs: list[Tensor]) -> list[Tensor]:
    (x, probability, train), (result, mask) = args, outputs
    if train is False or probability in (0, 1):
        return outputs
    return [result.where(mask, x / (1 - probability)), (result == 0) | result.isnan() | mask]


def generate_random_op(sampler: Sampler) -> OpCall:
    """The parameters fix enough of each result to show a misplaced or an unwritten element."""
    name = sampler.choice(
        ["dropout", "bernoulli", "exponential", "poisson", "gamma", "dirichlet", "multinomial"]
    )
    dtype = sampler.choice(FLOATS if name in ("dropout", "bernoulli") else FULL_FLOATS)
    shape = sampler.draw_shape(sampler.randint(1, 2 if name == "multinomial" else 4))
    flags = sampler.draw_values(shape, torch.bool).to(dtype)
    call = OpCall(aten.bernoulli.Tensor, [], is_differentiable=False)
    if name == "dropout":
        x = sampler.draw_layout(sampler.draw_values(shape, dtype), can_expand=True)
        call.op, call.canonicalize = aten.native_dropout.default, _canonicalize_dropout
        call.args = [x, sampler.choice([0, 0.25, 0.5, 1]), sampler.choice([None, True, False])]
    elif name == "bernoulli":
        call.args = [sampler.draw_tensor(shape, sampler.choice([*REALS, torch.bool]))]
        if sampler.draw_bool():
            call.args.append(sampler.draw_layout(sampler.choice([flags, flags[:1]]), True))
        else:
            call.op = aten.bernoulli_.float
            call.args.append(sampler.choice([0.0, 1.0]))
    elif name == "exponential":
        call.op, call.args = aten.exponential.default, [sampler.draw_layout(-1 - flags), 2.0]
        call.canonicalize = lambda args, outputs: [(outputs[0] >= 0) & (outputs[0] < 100)]
    elif name == "multinomial":
        weights = torch.zeros(shape, dtype=dtype)
        if shape[-1]:
            weights.scatter_(-1, sampler.draw_indices([*shape[:-1], 1], shape[-1]), 2)
        count = sampler.choice([1, sampler.randint(2, 20)])
        call.op = aten.multinomial.default
        call.args = [sampler.draw_layout(weights), count, count > 1 or sampler.draw_bool()]
    else:
        ops = {"poisson": aten.poisson, "gamma": aten._standard_gamma}
        call.op = ops.get(name, aten._sample_dirichlet).default
        rates = flags * 1e6 + 1
        rates[..., :1] = 1e6
        call.args = [sampler.draw_layout(rates)]
        threshold = 1e-3 if name == "dirichlet" else 1e3
        call.canonicalize = lambda args, outputs: [outputs[0] > threshold]
    return call


def generate_fused_step(sampler: Sampler) -> OpCall:
    name = sampler.choice(["adam", "adamw", "adagrad", "sgd", "unscale"])
    dtype, flags = sampler.choice(FLOATS), [sampler.draw_bool() for _ in range(3)]
    shapes = [sampler.draw_shape() for _ in range(sampler.randint(1, 3))]
    # The kernels require dense tensors, with one layout for a parameter and all of its state.
    orders = [sampler.sample(range(len(shape)), len(shape)) for shape in shapes]
    strides = [torch.empty_permuted(*pair).stride() for pair in zip(shapes, orders, strict=True)]

    def draw_list() -> list[TensorSpec]:
        values = (sampler.add_non_finite(sampler.draw_uniform(s, dtype) + 0.1) for s in shapes)
        return list(map(TensorSpec, values, strides))

    def make_scalar(value: float) -> TensorSpec:
        return TensorSpec(torch.tensor(value), (), has_fixed_dtype=True)

    if name == "unscale":
        op = aten._amp_foreach_non_finite_check_and_unscale_.default
        return OpCall(
            op, [draw_list(), make_scalar(0.0), make_scalar(0.5)], is_differentiable=False
        )
    steps = [make_scalar(float(sampler.randint(1, 5))) for _ in shapes]
    options: dict[str, Any] = {"lr": 0.1, "weight_decay": sampler.choice([0, 0.2])}
    options["maximize"] = flags[0]
    if sampler.draw_bool(0.3):
        options |= {"grad_scale": make_scalar(2.0), "found_inf": make_scalar(float(flags[2]))}
    args = [draw_list() for _ in range(3)]
    if name == "sgd":
        options |= {"momentum": 0.9, "dampening": 0.1}
        options |= {"nesterov": flags[1], "is_first_step": flags[2]}
    elif name == "adagrad":
        args.append(steps)
        options |= {"lr_decay": 0.1, "eps": 1e-6}
    else:
        args += [draw_list(), draw_list() if flags[1] else [], steps]
        options |= {"beta1": 0.9, "beta2": 0.99, "eps": 1e-6, "amsgrad": flags[1]}
    op = getattr(aten, f"_fused_{name}_").default
    return OpCall(op, args, options, is_differentiable=False)


def generate_list_op(sampler: Sampler) -> OpCall:
    """These ops run torch's generic kernel on the CPU, so the ops that they call are repaired."""
    kind, dtype = sampler.randrange(4), sampler.choice(NUMBERS)
    shape = sampler.draw_shape(sampler.randint(1, 3))
    axis, tensors = sampler.randrange(len(shape)), [sampler.draw_tensor(shape, dtype) for _ in "ab"]
    if kind == 0:
        return OpCall(aten._foreach_add.List, [tensors, tensors[::-1]], {"alpha": 2})
    if kind == 1:
        args = [tensors, axis, sampler.randint(1, 4)]
        return OpCall(aten._chunk_cat.default, args, is_exact=True, is_differentiable=False)
    if kind == 2:
        first = sampler.randint(0, shape[axis])
        args = [tensors[0], [first, shape[axis] - first], axis]
        return OpCall(aten.split_with_sizes_copy.default, args, is_exact=True)
    dtype, groups = sampler.choice([torch.float32, *HALVES]), sampler.randint(1, 3)
    shapes = [groups, sampler.randint(1, 9), 8], [groups, 8, 8]
    factors = [make_contiguous_spec(sampler.draw_values(shape, dtype)) for shape in shapes]
    return OpCall(aten._grouped_mm.default, factors, is_differentiable=False)


GENERATOR_WEIGHTS = {
    generate_softmax: 3,
    generate_scan: 5,
    generate_selection: 6,
    generate_fft: 2,
    generate_rearrangement: 3,
    generate_histogram: 1,
    generate_range: 2,
    generate_random_op: 3,
    generate_fused_step: 1,
    generate_list_op: 1,
}
