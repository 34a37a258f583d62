"""Allocates tensors that have the memory layout of another tensor, at another shape."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._prims_common.wrappers import _maybe_resize_out


def get_memory_order(tensor: Tensor) -> list[int]:
    """Return the axes, outermost first. One of length 1 has the stride of the next outer one."""
    strides = tensor.stride()
    is_expanded = any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True))
    if is_expanded or (0 in strides and tensor.is_contiguous()):
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda a: (-strides[a], tensor.shape[a] == 1))


def empty_like(prototype: Tensor | None, shape: Sequence[int]) -> Any:
    """Allocate `shape` in the layout of `prototype`, with its conjugate and negative bits."""
    if prototype is None:
        return None
    order = get_memory_order(prototype)
    result = torch.empty_permuted(shape, order, dtype=prototype.dtype, device=prototype.device)
    return _copy_view_bits(result, prototype)


def resize_like(out: Tensor, prototype: Tensor, shape: Sequence[int]) -> None:
    """Give `out` `shape` and the metadata of `prototype`, the `out=` of the dry run."""
    strides = torch.empty_permuted(shape, get_memory_order(prototype), device="meta").stride()
    if out.shape != tuple(shape):
        _maybe_resize_out(out, tuple(shape))
        out.as_strided_(shape, strides)
    # With other strides, torch runs the kernel on a temporary and copies the values back.
    if prototype.is_conj() and out.stride() == strides:
        torch._C._set_conj(out, True)


def make_sample(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return zeros in the layout of `tensor`, by default with at most 2 elements on each axis.

    Kernels choose their outputs' strides, and sometimes their algorithm, by the order of the
    inputs' strides and by whether the inputs have gaps or are expanded. All of these are kept.
    """
    shape = [min(n, 2) for n in tensor.shape] if shape is None else shape
    strides = _compute_sample_strides(tensor, shape)
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True) if n)
    # Some kernels read an expanded input as if it were contiguous.
    buffer = tensor.new_zeros(max(span, prod(shape)))
    return _copy_view_bits(buffer.as_strided(shape, strides), tensor)


def copy_in_layout(view: Tensor, tensor: Tensor) -> Tensor:
    """Copy `view`, a slice of `tensor`, into a sample of `tensor`."""
    sample = make_sample(tensor, view.shape)
    stored = tuple(slice(None if stride else 1) for stride in sample.stride())
    sample[stored].copy_(view[stored])
    return sample


def copy_column_major(matrices: Tensor) -> Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format).mT


def _compute_sample_strides(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    lengths, strides = tensor.shape, tensor.stride()
    result = [0] * len(shape)
    # The strides that a dense next axis would have, in `tensor` and in the sample.
    dense_stride = sample_dense_stride = inner_sample_stride = 1
    order = sorted(range(len(shape)), key=lambda a: (strides[a], lengths[a] > 1))
    for axis in order:
        if strides[axis] == 0:
            continue
        if lengths[axis] <= 1 and shape[axis] <= 1 and strides[axis] < dense_stride:
            result[axis] = inner_sample_stride
            continue
        result[axis] = sample_dense_stride
        if strides[axis] > dense_stride:
            smaller = (result[a] for a in order if strides[a] < strides[axis])
            result[axis] = 1 + max([sample_dense_stride, *smaller])
        if max(lengths[axis], shape[axis]) > 1:
            dense_stride, inner_sample_stride = strides[axis] * lengths[axis], result[axis]
            sample_dense_stride = result[axis] * max(shape[axis], 1)
    return result


def _copy_view_bits(result: Tensor, prototype: Tensor) -> Tensor:
    if prototype.is_conj():
        torch._C._set_conj(result, True)
    if prototype.is_neg():
        torch._C._set_neg(result, True)
    return result
