"""Output shapes of pools, convolutions and resizes, by the arithmetic of ONNX Runtime's kernels.

The kernels differ from the ONNX specification for `ceil_mode`, for `auto_pad`, for windows that are
larger than their input, and in rounding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import TensorProto

from bigsafe.planning.split_rules import Params

from .adapter import InferenceContext, OutputTypes
from .constant_propagation import UNKNOWN
from .symbolic_dims import Dim, Dims, SymbolicDims, is_formula


class Window(NamedTuple):
    """The attributes of a sliding window along one spatial axis."""

    kernel_size: Dim
    stride: int
    dilation: int
    head_padding: int
    tail_padding: int

    @property
    def extent(self) -> Dim:
        return (self.kernel_size - 1) * self.dilation + 1


def has_same_padding(params: Params) -> bool:
    return params.get("auto_pad") in ("SAME_LOWER", "SAME_UPPER")


def read_windows(params: Params, kernel_shape: Sequence[Dim]) -> list[Window]:
    """Return the window of each spatial axis. With `auto_pad`, both paddings are 0."""
    rank = len(kernel_shape)
    strides, dilations = (params.get(name) or [1] * rank for name in ("strides", "dilations"))
    is_explicit = params.get("auto_pad", "") in ("", "NOTSET")
    pads = (is_explicit and params.get("pads")) or [0] * 2 * rank
    rows = zip(kernel_shape, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*row) for row in rows]


def _divide_truncating(dims: SymbolicDims, dividend: Dim, divisor: int) -> Dim:
    return dividend if divisor == 1 else dims.define("div({}, {})", dividend, divisor)


def _count_windows(length: Dim, window: Window, params: Params, dims: SymbolicDims) -> Dim:
    stride, head_padding = window.stride, window.head_padding
    padding = head_padding + window.tail_padding
    if has_same_padding(params):
        count = _divide_truncating(dims, length + stride - 1, stride)
        if window.dilation == 1 and not params.get("ceil_mode"):
            return count
        # The padding is that of the undilated kernel.
        padding = (count - 1) * stride + window.kernel_size - length
        head_padding = _divide_truncating(
            dims, padding + int(params["auto_pad"] == "SAME_LOWER"), 2
        )
    last_start = length + padding - window.extent
    if params.get("ceil_mode") != 1:
        return _divide_truncating(dims, last_start, stride) + 1
    last_index = dims.define("ceil(float32(float32({}) / {}))", last_start, stride)
    # The last window is dropped if it starts in the tail padding.
    fields = last_index, stride, length + head_padding
    return dims.define("{0} + ({0} * {1} < {2})", *fields, nonnegative=True)


def infer_pool(context: InferenceContext) -> OutputTypes:
    dtypes, shapes, params, dims = context
    pairs = zip(shapes[0][2:], read_windows(params, params["kernel_shape"]), strict=True)
    shape = (*shapes[0][:2], *(_count_windows(*pair, params, dims) for pair in pairs))
    return [(dtypes[0], shape), (TensorProto.INT64, shape)]


def _compute_convolution_shape(context: InferenceContext, weight_index: int) -> Dims:
    _, shapes, params, dims = context
    x, weight = shapes[0], shapes[weight_index]
    pairs = zip(x[2:], read_windows(params, params.get("kernel_shape") or weight[2:]), strict=True)
    return (x[0], weight[0], *(_count_windows(*pair, params, dims) for pair in pairs))


def infer_convolution(context: InferenceContext) -> OutputTypes:
    return [(context.dtypes[0], _compute_convolution_shape(context, weight_index=1))]


def infer_integer_convolution(context: InferenceContext) -> OutputTypes:
    return [(TensorProto.INT32, _compute_convolution_shape(context, weight_index=1))]


def infer_quantized_convolution(context: InferenceContext) -> OutputTypes:
    return [(context.dtypes[7], _compute_convolution_shape(context, weight_index=3))]


def infer_transposed_convolution(context: InferenceContext) -> OutputTypes:
    dtypes, shapes, params, dims = context
    x, weight = shapes[:2]
    windows = read_windows(params, params.get("kernel_shape") or weight[2:])
    output_padding = params.get("output_padding") or [0] * len(windows)

    def compute_lengths() -> Iterator[Dim]:
        for length, window, extra in zip(x[2:], windows, output_padding, strict=True):
            last_span = window.extent + extra - window.head_padding - window.tail_padding
            if has_same_padding(params):  # The padding is never negative.
                last_span = dims.define_min(last_span, window.stride)
            yield (length - 1) * window.stride + last_span

    lengths = params.get("output_shape", [])[-len(windows) :] or compute_lengths()
    return [(dtypes[0], (x[0], weight[1] * params["group"], *lengths))]


def _scale_length(length: Dim, scale: Dim, dims: SymbolicDims) -> Dim:
    if not is_formula(scale) and float(scale).is_integer():
        return length * int(scale)
    return dims.define("floor(float32(float32({}) * {}))", length, scale, nonnegative=True)


def get_resized_axes(rank: int, params: Params) -> list[int]:
    return [range(rank)[axis] for axis in params.get("axes") or range(rank)]


def infer_resize(context: InferenceContext) -> OutputTypes:
    dtypes, shapes, params, dims = context
    x, scales, sizes = shapes[0], params.get("scales"), params.get("sizes")
    axes, shape = get_resized_axes(len(x), params), list(x)
    policy = params.get("keep_aspect_ratio_policy", "stretch")
    if sizes is UNKNOWN or (not sizes and scales is UNKNOWN):
        lengths = [dims.create_unknown() for _ in axes]
    elif not sizes:
        pairs = zip(axes, scales or (), strict=True)
        lengths = [_scale_length(x[axis], scale, dims) for axis, scale in pairs]
    elif policy == "stretch":
        lengths = sizes
    else:
        # With such a policy, the kernel ignores each axis that is specified as a negative number.
        size_by_axis = dict(zip(params.get("axes") or axes, sizes, strict=True))
        axes = [axis for axis in size_by_axis if axis >= 0]
        sizes = [size_by_axis[axis] for axis in axes]
        lengths = axes and _fit_aspect_ratio([x[axis] for axis in axes], sizes, policy, dims)
    for axis, length in zip(axes, lengths, strict=True):
        shape[axis] = length
    return [(dtypes[0], tuple(shape))]


def _fit_aspect_ratio(
    lengths: list[Dim], sizes: list[Dim], policy: str, dims: SymbolicDims
) -> list[Dim]:
    ratios = tuple(
        dims.define("float32(float32({0}) / float32({1})) if {1} else 1.0", *pair)
        for pair in zip(sizes, lengths, strict=True)
    )
    scale = dims.define("min({})" if policy == "not_larger" else "max({})", ratios)
    template = "floor(float32(float32({}) * {}) + 0.5)"
    return [dims.define(template, length, scale, nonnegative=True) for length in lengths]
