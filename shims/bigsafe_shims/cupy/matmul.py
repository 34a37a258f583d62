"""CuPy's matrix products. Their sizes, and the offsets in the integer kernel, are 32-bit.

Large floating-point operands with short axes are passed to cuBLAS intact, and are checked there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np

from bigsafe import settings
from bigsafe.kernels.view import View
from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand, Shape
from bigsafe.planning.limits import (
    INTEGER_ROWS,
    INTEGER_TILE,
    PADDED_TILES,
    ROW_TILES,
    find_violations,
)
from bigsafe.planning.split_rules import GEMM, MismatchError
from bigsafe.settings import INT32_MAX

from .describe import Array, Original, Thunk, check_call, describe_call

_RULE = GEMM._replace(signature="... m k, ... k n -> ... m n")
_ALIASES = "dot", "einsum", "inner", "tensordot"
# With fewer output tiles than this, a product is split along k to occupy the device.
_FULL_OCCUPANCY_TILES = 2048
_MIN_SPLIT_K = 1024


def _add_fast_path(check: Callable[..., Array]) -> Callable[..., Array]:
    def guard(original: Original, a: Any, b: Any, out: Array = None) -> Array:
        try:
            is_small = (
                a.size * b.size <= settings.min_configured_limit and a.size + b.size <= INTEGER_ROWS
            )
            is_small = is_small or _is_within_limits(a, b, a.shape[-1])
        except (AttributeError, IndexError, TypeError):  # `a` or `b` is not an array with axes.
            is_small = True
        if is_small:
            return original(a, b) if out is None else original(a, b, out)
        return _run_slow_path(original, check, a, b, *(() if out is None else (out,)))

    return guard


def check_tensordot(
    original: Original, a: Array, b: Array, out: Array, n: int, m: int, k: int, ret_shape: Shape
) -> Array:
    if (
        n * m * k <= settings.min_configured_limit and (n + m) * k <= INTEGER_ROWS
    ) or _is_within_limits(a, b, k):
        return original(a, b, out, n, m, k, ret_shape)
    return _run_slow_path(original, _check_contraction, a, b, out, n, m, k, ret_shape)


def _is_within_limits(a: Array, b: Array, k: int) -> bool:
    a_size, b_size, limit = a.size, b.size, settings.get_settings().limit
    if a_size > limit or b_size > limit:
        return False
    return a.dtype.kind not in "biu" or (
        a_size * b_size <= limit * k * k
        and a_size <= INTEGER_ROWS * k
        and max(a_size + INTEGER_TILE * k, 2 * b_size) <= INT32_MAX
    )


def _run_slow_path(original: Original, check: Callable[..., Array], *args: Any) -> Array:
    are_arrays = all(isinstance(x, cupy._core.core._ndarray_base) for x in args[:2])
    if settings.get_settings().mode == "off" or not are_arrays:
        return original(*args)
    return check(partial(original, *args), *args)


@_add_fast_path
def check_matmul(run_original: Thunk, a: Array, b: Array, out: Array = None) -> Array:
    if max(a.ndim, b.ndim) <= 2 or not (a.ndim and b.ndim):
        return _check_as_contraction(run_original, a, b, out)
    matrices = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    input_shapes = [matrix.shape for matrix in matrices]
    try:
        (product_shape,) = _RULE.compute_output_shapes(input_shapes, {})
    except MismatchError:
        return run_original()
    shape = *product_shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())
    if out is not None and getattr(out, "shape", None) != shape:
        return run_original()
    gemm_shapes = [*input_shapes, product_shape]
    return _check_product(run_original, a, b, out, shape, gemm_shapes, lambda: matrices)


@_add_fast_path
def check_dot(run_original: Thunk, a: Array, b: Array, out: Array = None) -> Array:
    is_valid = out is None or (
        isinstance(out, cupy.ndarray)
        and out.flags.c_contiguous
        and out.dtype == np.promote_types(a.dtype, b.dtype)
    )
    return _check_as_contraction(run_original, a, b, out) if is_valid else run_original()


def _check_as_contraction(run_original: Thunk, a: Array, b: Array, out: Array) -> Array:
    axis = max(b.ndim - 2, 0)
    if not (a.ndim and b.ndim and a.size and b.size):
        return run_original()
    k, shape = a.shape[-1], (*a.shape[:-1], *b.shape[:axis], *b.shape[axis + 1 :])
    if b.shape[axis] != k or (out is not None and getattr(out, "size", None) != prod(shape)):
        return run_original()
    a, b = cupy.moveaxis(a, -1, 0), cupy.moveaxis(b, axis, 0)
    return _check_contraction(run_original, a, b, out, a.size // k, b.size // k, k, shape)


def _check_contraction(
    run_original: Thunk, a: Array, b: Array, out: Array, m: int, n: int, k: int, shape: Shape
) -> Array:
    """The contracted axes come first in `a` and `b`. A scalar result is a plain reduction."""
    if m * n <= 1:
        return run_original()

    def get_matrices() -> tuple[Array, Array]:
        return a.reshape(k, m).T, b.reshape(k, n)

    gemm_shapes = (m, k), (k, n), (m, n)
    return _check_product(run_original, a, b, out, tuple(shape), gemm_shapes, get_matrices)


def _describe_product(shapes: Sequence[Shape], dtype: np.dtype) -> Call:
    labels = _RULE.label_axes(shapes[:2], shapes[2:], {})
    operands = [
        Operand.create(name, shape, dtype.itemsize, axes=axes)
        for name, shape, axes in zip(("a", "b", "out"), shapes, labels, strict=True)
    ]
    limits = (ROW_TILES, PADDED_TILES) if dtype.kind in "biu" else ()
    return describe_call("matmul", operands[:2], operands[2:], limits, _ALIASES)


def _check_product(
    run_original: Thunk,
    a: Array,
    b: Array,
    out: Array,
    result_shape: Shape,
    gemm_shapes: Sequence[Shape],
    get_matrices: Callable[[], tuple[Array, Array]],
) -> Array:
    dtype, limit = np.promote_types(a.dtype, b.dtype), settings.get_settings().limit
    a_shape, _, c_shape = gemm_shapes
    if is_integer := dtype.kind in "biu":  # Each matrix of a batch gets a pointer of its own.
        fits = not find_violations(_describe_product([s[-2:] for s in gemm_shapes], dtype), limit)
    else:
        fits = max(prod(c_shape[:-2]), *a_shape[-2:], c_shape[-1]) <= limit
    if fits or not all(map(prod, gemm_shapes)):
        return run_original()
    call = _describe_product(gemm_shapes, dtype)

    def run_repair(multiply: Callable[[Array, Array, Array], None]) -> Array:
        can_write_out = (
            out is not None
            and (out.dtype, out.flags.c_contiguous) == (dtype, True)
            and not any(cupy.may_share_memory(out, x) for x in (a, b))
        )
        c = (out if can_write_out else cupy.empty(result_shape, dtype)).reshape(c_shape)
        multiply(*get_matrices(), c)
        if out is not None and not can_write_out:
            out[...] = c.reshape(out.shape)
        return c.reshape(result_shape) if out is None else out

    def find_repair() -> Thunk | None:
        if is_integer:
            return partial(run_repair, _multiply_by_kernel)
        plan = planner.plan_chunks(call, limit)
        return partial(run_repair, partial(_multiply_in_chunks, plan, call)) if plan else None

    return check_call(call, run_original, "rerouted" if is_integer else "chunked", find_repair)


def _multiply_in_chunks(plan: planner.ChunkPlan, call: Call, a: Array, b: Array, c: Array) -> None:
    # A partial sum must not be rounded to half precision.
    dtype = np.promote_types(c.dtype, np.float32) if plan.summed_labels else c.dtype
    inputs = list(zip((a, b), call.inputs, strict=True))
    for group in plan.iterate_groups():
        # The chunks are copied, because CuPy would truncate even the stride of a single row.
        products = (
            cupy.matmul(*(x[operand.get_slices(chunk)].astype(dtype, "C") for x, operand in inputs))
            for chunk in group
        )
        total = next(products)
        if plan.summed_labels:
            total = total.astype(np.promote_types(dtype, np.float64))
            for product in products:
                total += product
        c[call.outputs[0].get_slices(group[0])] = total


def _multiply_by_kernel(a: Array, b: Array, c: Array) -> None:
    from bigsafe.kernels.gemm import TILE_SIZE, multiply_matrices

    (m, k), n = a.shape[-2:], b.shape[-1]
    a, b = (x.astype(c.dtype, copy=False) for x in (a, b))
    a, b = (cupy.broadcast_to(x, (*c.shape[:-2], *x.shape[-2:])) for x in (a, b))
    tile_count = -(-m // TILE_SIZE) * -(-n // TILE_SIZE)
    split_count = min(_FULL_OCCUPANCY_TILES // tile_count, k // _MIN_SPLIT_K)
    for index in np.ndindex(c.shape[:-2]):
        lhs, rhs, result = (View.from_array(x[index][None]) for x in (a, b, c))
        if split_count < 2:
            multiply_matrices(result, lhs, rhs)
            continue
        step, sums = k // split_count, cupy.empty((split_count + 1, m, n), c.dtype)
        lhs = lhs._replace(strides=(step * lhs.strides[2], *lhs.strides[1:]))
        rhs = rhs._replace(strides=(step * rhs.strides[1], *rhs.strides[1:]))
        # The batch axis now selects a split of k. The last split is the remainder.
        for start, stop, depth in (0, split_count, step), (split_count, len(sums), k % split_count):
            splits = slice(start, stop)
            lhs_splits = lhs.get_subview((splits, slice(0, m), slice(0, depth)))
            rhs_splits = rhs.get_subview((splits, slice(0, depth), slice(0, n)))
            multiply_matrices(View.from_array(sums[splits]), lhs_splits, rhs_splits)
        c[index] = sums.sum(0)
