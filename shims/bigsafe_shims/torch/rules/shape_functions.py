"""Shape helpers that the rules share, and the geometry of sliding windows."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bigsafe.planning.calls import Shape
from bigsafe.planning.split_rules import MismatchError, Params, Shapes


def require_shape(shape: Shape | None) -> Shape:
    if shape is None:
        raise MismatchError("a required tensor is undefined")
    return shape


def require(condition: object, expected: str) -> None:
    if not condition:
        raise MismatchError(f"expected {expected}")


def wrap_dim(shape: Shape | None, dim: int) -> int:
    rank = max(len(require_shape(shape)), 1)
    require(-rank <= dim < rank, "dim in range")
    return dim % rank


def replace_axis(shape: Shape | None, dim: int, *length: int) -> Shape:
    """Return `shape` with `length` on axis `dim`, or without that axis if `length` is omitted."""
    shape, axis = require_shape(shape), wrap_dim(shape, dim)
    return (*shape[:axis], *length, *shape[axis + 1 :]) if shape else ()


def format_term(shape: Shape | None, dim: int) -> str:
    """Return the signature term that leaves axis `dim` unsplit and labels the other axes."""
    axis = wrap_dim(shape, dim)
    return " ".join("_" if i == axis else f"a{i}" for i in range(len(require_shape(shape))))


def copy_shapes(*indices: int) -> Callable[[Shapes, Params], list[Shape]]:
    """Return a shape function whose outputs have the shapes of the inputs at `indices`."""
    return lambda inputs, params: [require_shape(inputs[index]) for index in indices]


def expand_per_axis(values: Sequence[int], rank: int) -> list[int]:
    require(len(values) in (1, rank), "one value, or one per axis")
    return list(values) * (rank // len(values))


class Window(NamedTuple):
    """The sliding window of a pool or a convolution, along one axis."""

    width: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.width - 1) + 1

    def count_positions(self, length: int, ceil_mode: bool = False) -> int:
        max_offset = length + 2 * self.padding - self.extent
        steps = -(-max_offset // self.stride) if ceil_mode else max_offset // self.stride
        # A window may not start in the padding.
        return steps + (not ceil_mode or steps * self.stride < length + self.padding)


def build_windows(kernel: Sequence[int], params: Params, rank: int) -> list[Window]:
    fields = kernel, params["stride"] or kernel, params["padding"], params.get("dilation", [1])
    windows = list(map(Window, *(expand_per_axis(values, rank) for values in fields)))
    for width, stride, padding, dilation in windows:
        require(min(width, stride, dilation, padding + 1) > 0, "positive window parameters")
    return windows


def compute_convolution_shapes(inputs: Shapes, params: Params) -> list[Shape]:
    x, weight, groups = require_shape(inputs[0]), require_shape(inputs[1]), params["groups"]
    require(len(x) == len(weight) > 2 and groups > 0 and not weight[0] % groups, "a valid weight")
    windows = build_windows(weight[2:], params, len(x) - 2)
    in_channels, out_channels = weight[1] * groups, weight[0]
    if params["transposed"]:
        in_channels, out_channels = out_channels, in_channels
        output_padding = expand_per_axis(params["output_padding"], len(windows))
        axes = list(zip(x[2:], windows, output_padding, strict=True))
        require(all(0 <= p < max(w.stride, w.dilation) for _, w, p in axes), "valid output_padding")
        lengths = [(n - 1) * w.stride - 2 * w.padding + w.extent + p for n, w, p in axes]
    else:
        lengths = list(map(Window.count_positions, windows, x[2:]))
    require(x[1] == in_channels and inputs[2] in (None, (out_channels,)), "matching channel counts")
    require(min(lengths) > 0, "positive output lengths")
    return [(x[0], out_channels, *lengths)]


def compute_indexed_shape(shape: Shape, indices: Sequence[Tensor | None]) -> Shape:
    """Return the indexed axes of ``x[indices]``, then the others. No index may be a mask."""
    index_shapes = [index.shape for index in indices if index is not None]
    unindexed_sizes = [n for n, index in zip_longest(shape, indices) if index is None]
    try:
        return (*np.broadcast_shapes(*index_shapes), *unindexed_sizes)
    except ValueError:
        raise MismatchError(f"the index shapes {index_shapes} do not broadcast") from None
