"""CuPy's quantiles. Its sort is 64-bit, but selecting from the sorted rows is not."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bigsafe.planning.calls import Operand

from .describe import Array, Original, can_skip_check, check_call, describe_call

_MAX_BATCHED_SORT_LENGTH = 2**24
_KNOWN_OPTIONS = {"axis", "out", "overwrite_input", "method", "keepdims"}
# Takes the quantiles and the row length, and returns positions in the sorted row.
ComputePositions = Callable[[Array, int], Array]


def _compute_plotting_positions(alpha: float, q: Array, length: int) -> Array:
    """Hyndman and Fan's continuous definitions, in all of which beta equals `alpha`."""
    return np.clip(q * (length - alpha - alpha + 1) + alpha - 1, 0, length - 1)


_SELECTING_METHODS: dict[str, ComputePositions] = {
    "lower": lambda q, length: np.floor(q * (length - 1)),
    "higher": lambda q, length: np.ceil(q * (length - 1)),
    "nearest": lambda q, length: np.rint(q * (length - 1)),
    "inverted_cdf": lambda q, length: np.clip(np.ceil(q * length) - 1, 0, length - 1),
}
METHODS: dict[str, ComputePositions] = _SELECTING_METHODS | {
    "linear": lambda q, length: q * (length - 1),
    "midpoint": lambda q, length: (np.floor(q * (length - 1)) + np.ceil(q * (length - 1))) / 2,
    "weibull": partial(_compute_plotting_positions, 0),
    "median_unbiased": partial(_compute_plotting_positions, 1 / 3),
    "normal_unbiased": partial(_compute_plotting_positions, 3 / 8),
    "hazen": partial(_compute_plotting_positions, 1 / 2),
}


def check_quantile(original: Original, a: Array, q: Any, **options: Any) -> Array:
    run_original = partial(original, a, q, **options)
    if can_skip_check(a.size):
        return run_original()
    call = describe_call(
        "quantile", [Operand.create("a", a.shape, a.itemsize)], aliases=["percentile"]
    )
    # A dry run on one element validates the arguments and gives the output dtype.
    sample = a[(slice(0, 1),) * a.ndim].copy()
    dtype = original(sample, q, **options | {"out": None, "keepdims": False}).dtype
    if options.keys() != _KNOWN_OPTIONS or options["method"] not in METHODS:
        return check_call(call, run_original, "rerouted", lambda: None)
    axis = options.pop("axis")
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    if options["method"] in _SELECTING_METHODS and can_skip_check(prod(a.shape[i] for i in axes)):
        return run_original()
    repair = partial(_compute_quantiles, a, cupy.asarray(q, np.float64), axes, dtype, **options)
    return check_call(call, run_original, "rerouted", lambda: repair)


def _compute_quantiles(
    a: Array,
    q: Array,
    axes: tuple[int, ...],
    dtype: np.dtype,
    *,
    out: Array,
    overwrite_input: bool,
    method: str,
    keepdims: bool,
) -> Array:
    length = prod(a.shape[i] for i in axes)
    transposed = cupy.moveaxis(a, axes, range(-len(axes), 0))
    can_overwrite = overwrite_input and transposed.flags.c_contiguous
    rows = (transposed if can_overwrite else transposed.copy()).reshape(-1, length)
    # Sorting one row at a time needs no auxiliary array of keys.
    for chunk in rows if length > _MAX_BATCHED_SORT_LENGTH else [rows]:
        chunk.sort(axis=-1)
    positions = METHODS[method](q.reshape(-1), length)
    floor_indices = cupy.floor(positions).astype(np.int64)
    values = rows.T[floor_indices].astype(dtype)
    if method not in _SELECTING_METHODS:
        upper = rows.T[cupy.minimum(floor_indices + 1, length - 1)].astype(dtype)
        weight, delta = (positions - floor_indices).astype(dtype)[:, None], upper - values
        values = cupy.where(weight < 0.5, values + delta * weight, upper - delta * (1 - weight))
    if out is not None:
        out[...] = values.reshape(out.shape)
        return out
    shape = [1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes]
    return values.reshape((*(() if keepdims and q.size == 1 else q.shape), *shape))
