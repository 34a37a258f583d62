"""Ops with no split axis, in 64-bit-safe array arithmetic: CuPy, or NumPy on the host."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Literal, NamedTuple, get_args

import numpy as np

from bigsafe.planning import tiling
from bigsafe.planning.split_rules import Params
from bigsafe.tiled_math import Array, ArrayHooks, Elementwise, Reduction, TiledMath, identity

from ..loading.graph import FLOAT_TYPES
from ..shape_inference.constant_propagation import build_slice_index
from ..shape_inference.symbolic_shapes import InferredNode
from ..split_rules.allow_lists import RepairKind, is_allowed
from ..split_rules.rules import list_reduced_axes, list_softmax_axes


def _upcast(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _reduce_tile(tile: Array, reduction: Reduction, axes: tuple[int, ...]) -> Array:
    tile = tile.astype(np.float64)
    return getattr(tile, reduction)(axes, keepdims=True) if axes else tile


class FallbackOperands(NamedTuple):
    xp: ModuleType  # numpy or cupy
    params: Params
    inputs: list[Array]
    outputs: list[Array]  # uninitialized
    limit: int

    def create_math(self, dtype: object = np.float64, upcast: Elementwise = _upcast) -> TiledMath:
        """`dtype` is that of the results of reductions."""
        hooks = ArrayHooks(self.xp, upcast, _reduce_tile, lambda _, s: self.xp.empty(s, dtype))
        return TiledMath(hooks, self.limit)


Fallback = Callable[[FallbackOperands], None]
_Reduction = Literal["sum", "max", "min", "mean"]


def _run_softmax(operands: FallbackOperands, is_log: bool) -> None:
    (x,), (y,) = operands.inputs, operands.outputs
    axes = [axis % x.ndim for axis in list_softmax_axes([x.shape], operands.params)]
    operands.create_math(np.promote_types(x.dtype, np.float32)).compute_softmax(y, x, axes, is_log)


def _run_norm(operands: FallbackOperands, is_centered: bool, per_channel: bool = False) -> None:
    xp, params, inputs, (y, *statistic_outputs), _ = operands
    (x, scale), bias = inputs[:2], inputs[2] if len(inputs) > 2 else None
    axes = range(x.ndim)[2 if per_channel else params.get("axis", -1) :]
    bias = xp.zeros((), x.dtype) if bias is None else bias
    if per_channel:
        scale, bias = (array.reshape(-1, *[1] * len(axes)) for array in inputs[1:])
    # The moments are float64, so that their sums do not overflow. Tiles are in `opmath`.
    opmath = np.promote_types(x.dtype, np.float32)
    math = operands.create_math(upcast=lambda tile: tile.astype(opmath, copy=False))
    mean, variance = math.compute_moments(x, axes, is_centered)
    mean = mean.astype(opmath)
    rstd = ((variance + params.get("epsilon", 1e-5)) ** -0.5).astype(opmath)
    arrays = x, mean, rstd, scale, bias
    operands.create_math().map_tiles(y, lambda x, m, r, s, b: (x - m) * r * s + b, *arrays)
    for out, statistic in zip(statistic_outputs, (mean, rstd)[not is_centered :], strict=False):
        if out is not None:
            out[...] = statistic


def _run_reduce(operands: FallbackOperands, reduction: _Reduction, is_pool: bool = False) -> None:
    x, (y,), math = operands.inputs[0], operands.outputs, operands.create_math()
    axes = range(2, x.ndim) if is_pool else list_reduced_axes(x.ndim, operands.params)
    if reduction == "mean":
        result = math.compute_mean(axes, identity, x)
    else:
        result = math.allocate_statistic(x, axes)
        math.reduce_tiles(result, identity, x, reduction=reduction)
    y[...] = result.reshape(y.shape)


def _run_quantize(operands: FallbackOperands) -> None:
    xp, _, (x,), (y, scale, zero_point), _ = operands
    math, bound = operands.create_math(), xp.empty((1,) * x.ndim, np.float64)
    # As in the runtime's kernel, NaN has no effect on the range and is quantized to 0.
    low = np.float32(math.reduce_tiles(bound, partial(xp.fmin, 0), x, reduction="min").item())
    high = np.float32(math.reduce_tiles(bound, partial(xp.fmax, 0), x, reduction="max").item())
    step = (high - low) / np.float32(255) if high > low else np.float32(1)
    scale[...], zero_point[...] = step, (offset := np.rint(np.fmin(-low / step, 255)))
    math.map_tiles(y, lambda x: xp.fmin(xp.fmax(xp.rint(x / step) + offset, 0), 255), x)


def unpack_gather(operands: FallbackOperands) -> tuple[Array, Array, Array, int]:
    """Return the table, indices, output and axis. Raise IndexError for an invalid index."""
    (table, indices), (y,) = operands.inputs, operands.outputs
    axis = operands.params["axis"] % table.ndim
    extent = table.shape[axis]
    if indices.size and not -extent <= indices.min().item() <= indices.max().item() < extent:
        raise IndexError(f"Gather has an index out of range for an axis of {extent}")
    return table, indices, y, axis


def _run_gather(operands: FallbackOperands) -> None:
    table, indices, y, axis = unpack_gather(operands)
    end = axis + indices.ndim
    for tile in tiling.iterate_tiles(y.shape, operands.limit):
        rows = table[(*tile[:axis], slice(None), *tile[end:])]
        tile_indices = indices[(*tile[axis:end], ...)].astype(np.int64)
        y[(*tile, ...)] = rows[(*[slice(None)] * axis, tile_indices)]


def _run_gather_elements(operands: FallbackOperands) -> None:
    """On the axes other than `axis`, the indices may cover only the start of the table."""
    table, indices, y, axis = unpack_gather(operands)
    for tile in tiling.iterate_tiles(y.shape, operands.limit):
        rows = table[(*tile[:axis], slice(None), *tile[axis + 1 :])]
        y[tile] = operands.xp.take_along_axis(rows, indices[tile].astype(np.int64), axis)


def _run_slice(operands: FallbackOperands) -> None:
    pairs = zip(("starts", "ends", "axes", "steps"), operands.inputs[1:], strict=False)
    x, bounds = operands.inputs[0], {name: a.tolist() for name, a in pairs if a is not None}
    operands.outputs[0][...] = x[build_slice_index({**operands.params, **bounds}, x.shape)]


def _pair_with_views(joined: Array, parts: list[Array], axis: int) -> Iterator[tuple[Array, Array]]:
    """Yield each of `parts` with its view of their concatenation, `joined`."""
    leading, start = (slice(None),) * (axis % joined.ndim), 0
    for part in parts:
        yield part, joined[(*leading, slice(start, start + part.shape[axis]))]
        start += part.shape[axis]


def _run_concat(operands: FallbackOperands) -> None:
    for x, view in _pair_with_views(operands.outputs[0], operands.inputs, operands.params["axis"]):
        view[...] = x


def _run_split(operands: FallbackOperands) -> None:
    for y, view in _pair_with_views(operands.inputs[0], operands.outputs, operands.params["axis"]):
        y[...] = view


_ARITHMETIC_FALLBACKS: dict[str, Fallback] = {
    "Softmax": partial(_run_softmax, is_log=False),
    "LogSoftmax": partial(_run_softmax, is_log=True),
    "LayerNormalization": partial(_run_norm, is_centered=True),
    "RMSNormalization": partial(_run_norm, is_centered=False),
    "SimplifiedLayerNormalization": partial(_run_norm, is_centered=False),
    "InstanceNormalization": partial(_run_norm, is_centered=True, per_channel=True),
    "GlobalAveragePool": partial(_run_reduce, reduction="mean", is_pool=True),
    "GlobalMaxPool": partial(_run_reduce, reduction="max", is_pool=True),
    **{f"Reduce{r.title()}": partial(_run_reduce, reduction=r) for r in get_args(_Reduction)},
    "DynamicQuantizeLinear": _run_quantize,
}
# These only move elements, so they accept any type, viewed as unsigned integers.
COPY_FALLBACKS: dict[str, Fallback] = {
    "Concat": _run_concat,
    "Gather": _run_gather,
    "GatherElements": _run_gather_elements,
    "Slice": _run_slice,
    "Split": _run_split,
}


def find_fallback(node: InferredNode) -> Fallback | None:
    op, first = node.node.op, node.inputs[0] if node.inputs else None
    if not is_allowed(RepairKind.REROUTE, node.node) or first is None:
        return None
    return COPY_FALLBACKS.get(op) or (
        _ARITHMETIC_FALLBACKS.get(op) if first.dtype in FLOAT_TYPES else None
    )
