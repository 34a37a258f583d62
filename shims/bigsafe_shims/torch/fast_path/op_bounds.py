"""Specialized size bounds for the ops that models launch most often.

Each takes its op's arguments, with dense tensors, and returns an upper bound on every element count
and span in the call. Nothing is cached, so a new shape costs no more than a repeated one. If a
bound is too large or raises, the call goes to `Guard.check_call`.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from torch import Tensor

from bigsafe.planning.limits import GRID_MAX

from ..rules import attention
from .generic_bounds import compute_strided_extent


def _bound_mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> float:
    if out is not None and not out.is_contiguous():
        return inf
    (m, k), (_, n) = a.shape, b.shape
    (a_stride0, a_stride1), (b_stride0, b_stride1) = a.stride(), b.stride()
    return m * (n + k + a_stride0) + k * (n + a_stride1 + b_stride0) + n * b_stride1


def _bound_addmm(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> float:
    return _bound_mm(a, b, out=out) if bias.is_contiguous() else inf


def _bound_bmm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> float:
    if out is not None and not out.is_contiguous():
        return inf
    batch_size, m, _ = a.shape
    return compute_strided_extent(a) + compute_strided_extent(b) + batch_size * m * b.shape[2]


def _bound_row_norm(x: Tensor, shape: Any, weight: Tensor | None, bias: Any, eps: float) -> float:
    if (weight is None or weight.is_contiguous()) and (bias is None or bias.is_contiguous()):
        return compute_strided_extent(x) or inf  # Empty rows still have statistics.
    return inf


def _bound_batch_norm(x: Tensor, *others: Any) -> float:
    for vector in others[:4]:
        if vector is not None and not vector.is_contiguous():
            return inf
    return compute_strided_extent(x) or inf


def _bound_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: object = None,  # Some kernels have a number here, and as the next argument.
    sequence_starts: object = None,
    *others: object,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> float:
    """The head axis may precede or follow the query axis."""
    batch_size, size1, size2, _ = query.shape
    if batch_size > GRID_MAX or size1 > GRID_MAX or isinstance(sequence_starts, Tensor):
        return inf
    mask = mask if attn_mask is None else attn_mask
    total = batch_size * size1 * size2 * max(value.shape) + compute_strided_extent(query)
    total += compute_strided_extent(key) + compute_strided_extent(value)
    return total + (compute_strided_extent(mask) if isinstance(mask, Tensor) else 0)


# The fused attention ops call these.
_INNER = ("_flash_attention_forward", "_efficient_attention_forward", "_cudnn_attention_forward")
BOUNDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("mm", "mm.out"), _bound_mm),
    **dict.fromkeys(("addmm", "addmm.out"), _bound_addmm),
    **dict.fromkeys(("bmm", "bmm.out"), _bound_bmm),
    **dict.fromkeys(("_softmax", "_log_softmax"), lambda x, dim, upcast: compute_strided_extent(x)),
    **dict.fromkeys((*attention.FORWARD_OPS, *_INNER), _bound_attention),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _bound_batch_norm),
    "native_layer_norm": _bound_row_norm,
    "_fused_rms_norm": lambda x, shape, weight, eps: _bound_row_norm(x, shape, weight, None, eps),
}
