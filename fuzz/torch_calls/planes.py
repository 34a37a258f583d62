"""Pads, pools, interpolation, grid sampling and convolution."""

from math import prod
from typing import Any

import torch

from bigsafe_shims.torch.rules.spatial import UPSAMPLES
from fuzz.torch_calls.op_call import OpCall, aten
from fuzz.torch_calls.sampler import COMPLEX, FLOATS, FULL_FLOATS, NUMBERS, REALS, Sampler

_UPSAMPLES = [
    (name, rank)
    for rank, names in UPSAMPLES.items()
    for name in (*names, *["_upsample_inter_area2d"] * (rank == 2))
    if hasattr(aten, name)
]
_SCALES = (0.3, 0.5, 0.77, 1.0, 1.03, 1.1, 1.3, 1.5, 2.0, 2.04, 7 / 3)


def _draw_images(sampler: Sampler, rank: int, is_batch_optional: bool = True) -> list[int]:
    """Return a shape with few planes, which are tiled, or with many, which are chunked."""
    has_many_planes = sampler.draw_bool(0.4)
    batch = [sampler.draw_length(4 if has_many_planes else 2)]
    channels = sampler.randint(1, 5 if has_many_planes else 2)
    plane = sampler.draw_shape(rank, 30 if has_many_planes else 100)
    has_batch = not is_batch_optional or sampler.draw_bool(0.8)
    return [*batch * has_batch, channels, *(max(length, 1) for length in plane)]


def generate_pad(sampler: Sampler) -> OpCall:
    rank, mode = sampler.randint(1, 3), sampler.choice(["reflection", "replication"])
    shape = _draw_images(sampler, rank)
    padding = [
        sampler.randint(
            -min((length - 1) // 2, 2), min(length - 1, 3) if mode == "reflection" else 3
        )
        for length in shape[::-1][:rank]
        for _ in range(2)
    ]
    x = sampler.draw_tensor(shape, sampler.choice(NUMBERS))
    return OpCall(getattr(aten, f"{mode}_pad{rank}d").default, [x, padding], is_exact=True)


def generate_pool(sampler: Sampler) -> OpCall:
    rank, is_max = sampler.randint(2, 3), sampler.draw_bool()
    shape = _draw_images(sampler, rank)
    kernel = [sampler.randint(1, min(length, 6 - rank)) for length in shape[-rank:]]
    stride = sampler.choice([[], sampler.draw_ints(rank, 1, 3), sampler.draw_ints(1, 1, 3)])
    padding = [sampler.randint(0, width // 2) for width in kernel]
    dtype = sampler.choice(REALS if is_max else (*FLOATS, torch.int64, torch.int64))
    args = [sampler.draw_tensor(shape, dtype, sampler.draw_bool(0.3)), kernel, stride, padding]
    if is_max:
        pairs = zip(kernel, shape[-rank:], strict=True)
        dilation = [sampler.randint(1, 1 + (2 * width - 2 <= length)) for width, length in pairs]
        op = getattr(aten, f"max_pool{rank}d_with_indices").default
        return OpCall(op, [*args, dilation, sampler.draw_bool()], is_exact=True)
    options = sampler.draw_bool(), sampler.draw_bool(), sampler.choice([None, None, 1, 3, -2])
    return OpCall(getattr(aten, f"avg_pool{rank}d").default, [*args, *options])


def generate_adaptive_pool(sampler: Sampler) -> OpCall:
    rank, is_max = sampler.randint(2, 3), sampler.draw_bool()
    shape = _draw_images(sampler, rank)
    x = sampler.draw_tensor(shape, sampler.choice(FLOATS), sampler.draw_bool(0.3))
    size = [sampler.draw_length(length + 1) for length in shape[-rank:]]
    name = f"adaptive_max_pool{rank}d" if is_max else f"_adaptive_avg_pool{rank}d"
    return OpCall(getattr(aten, name).default, [x, size], is_exact=is_max)


def generate_fractional_pool(sampler: Sampler) -> OpCall:
    rank, dtype = sampler.randint(2, 3), sampler.choice(FLOATS)
    shape = _draw_images(sampler, rank)
    shape[-rank:] = [length + 1 for length in shape[-rank:]]
    kernel = [sampler.randint(1, min(length - 1, 3)) for length in shape[-rank:]]
    size = [sampler.randint(1, n - width) for n, width in zip(shape[-rank:], kernel, strict=True)]
    samples = sampler.draw_uniform([*[1, *shape[:-rank]][-2:], rank], dtype) * 0.98
    args = [sampler.draw_tensor(shape, dtype), kernel, size]
    args.append(sampler.draw_layout(samples, is_differentiable=False))
    return OpCall(getattr(aten, f"fractional_max_pool{rank}d").default, args, is_exact=True)


def generate_unpool(sampler: Sampler) -> OpCall:
    rank = sampler.randint(2, 3)
    shape = _draw_images(sampler, rank)
    size = [length + sampler.randint(0, 2) for length in shape[-rank:]]
    # With a repeated index, torch does not specify which value is stored.
    order = sampler.draw_uniform([*shape[:-rank], prod(size)], torch.float64).argsort()
    indices = sampler.draw_layout(order[..., : prod(shape[-rank:])].reshape(shape))
    args = [sampler.draw_tensor(shape, sampler.choice(FLOATS)), indices, size]
    args += [[1] * 3, [0] * 3] * (rank == 3)
    return OpCall(getattr(aten, f"max_unpool{rank}d").default, args, is_exact=True)


def generate_upsample(sampler: Sampler) -> OpCall:
    name, rank = sampler.choice(_UPSAMPLES)
    shape = _draw_images(sampler, rank, is_batch_optional=False)
    takes_bytes = "nearest" in name or rank == 2
    floats = FULL_FLOATS if name.endswith(("_aa", "area2d")) else FLOATS
    x = sampler.draw_tensor(shape, sampler.choice([*floats, *[torch.uint8] * takes_bytes]))
    choices = sampler.choice([_SCALES] * 5 + [(1.0, 1.03, 1.1)])  # These often keep the size.
    scales: list[Any] = [max(sampler.choice(choices), 1.001 / length) for length in shape[2:]]
    size = [int(length * scale) for length, scale in zip(shape[2:], scales, strict=True)]
    args = [x, size, *[sampler.draw_bool(0.3)] * ("nearest" not in name and "area" not in name)]
    args += sampler.choice([scales, scales, [None] * rank])
    op = getattr(aten, name).default
    return OpCall(op, args, is_exact="nearest" in name, is_differentiable="area" not in name)


def generate_grid_sample(sampler: Sampler) -> OpCall:
    rank, dtype = sampler.randint(2, 3), sampler.choice(FLOATS)
    shape = _draw_images(sampler, rank, is_batch_optional=False)
    grid = sampler.draw_values([shape[0], *sampler.draw_shape(rank, 10), rank], dtype)
    if sampler.draw_bool(0.2):  # These points fall on pixel centers, edges and rounding ties.
        grid = (grid * 4).round() / 4
    args = [sampler.draw_tensor(shape, dtype), sampler.draw_layout(sampler.add_non_finite(grid))]
    options = sampler.randrange(3 if rank == 2 else 2), sampler.randrange(3), sampler.draw_bool()
    return OpCall(getattr(aten, f"grid_sampler_{rank}d").default, [*args, *options])


def generate_convolution(sampler: Sampler) -> OpCall:
    rank, groups = sampler.choice([1, 1, 2, 2, 2, 3]), sampler.choice([1, 1, 2])
    transposed, dtype = sampler.draw_bool(0.4), sampler.choice([*FLOATS, *FLOATS, torch.int64])
    plane = [max(length, 1) for length in sampler.draw_shape(rank, 40)]
    inputs, outputs = sampler.draw_ints(2, 1, 3)
    stride, dilation = (sampler.draw_ints(rank, 1, 3 if rank == 1 else 2) for _ in range(2))
    padding = sampler.draw_ints(rank, 0, 1 if transposed else 2)
    kernel = [
        sampler.randint(1, min((length + 2 * margin - 1) // step + 1, 5 - rank))
        for length, margin, step in zip(plane, padding, dilation, strict=True)
    ]
    output_padding = [sampler.randrange(step) * transposed for step in stride]
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    args = [
        sampler.draw_tensor([sampler.draw_length(3), groups * inputs, *plane], dtype),
        sampler.draw_tensor([*channels, *kernel], dtype),
        sampler.draw_optional([groups * outputs], dtype),
    ]
    options = stride, padding, dilation, transposed, output_padding, groups
    return OpCall(aten.convolution.default, [*args, *options])


def generate_unfold_or_fold(sampler: Sampler) -> OpCall:
    shape, dtype = _draw_images(sampler, 2), sampler.choice([*FLOATS, *COMPLEX, torch.bool])
    shape[0] *= 2
    dilation, stride, padding = (sampler.draw_ints(2, low, low + 1) for low in (1, 1, 0))
    kernel = [sampler.randint(1, 1 + (length > 2)) for length in shape[-2:]]
    options = kernel, dilation, padding, stride
    if sampler.draw_bool():
        return OpCall(aten.im2col.default, [sampler.draw_tensor(shape, dtype), *options], {}, True)
    if len(shape) == 3:
        shape[0] = max(shape[0], 1)
    columns = sampler.draw_tensor(aten.im2col(torch.empty(shape), *options).shape, dtype)
    return OpCall(aten.col2im.default, [columns, shape[-2:], *options])


GENERATOR_WEIGHTS = {
    generate_pad: 3,
    generate_pool: 5,
    generate_adaptive_pool: 3,
    generate_fractional_pool: 1,
    generate_unpool: 1,
    generate_upsample: 8,
    generate_grid_sample: 3,
    generate_convolution: 4,
    generate_unfold_or_fold: 1,
}
