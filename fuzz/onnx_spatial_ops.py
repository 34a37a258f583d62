"""Generators of convolutions, pools and resampling ops."""

from typing import Any

import numpy as np

from fuzz.onnx_builder import (
    IS_BEFORE_1_32,
    GraphBuilder,
    RejectedNodeError,
    Value,
    compute_magnitude,
    register_ops,
)

_IMAGE_RANKS = (3, 3, 3, 4, 4, 5)


def _draw_window(graph: GraphBuilder, x: Value, pads_within_kernel: bool = False) -> dict[str, Any]:
    rank = x.rank - 2
    kernel_shape = [graph.choose(1, 2, 3, 3, 4, 5) for _ in range(rank)]
    if graph.draw_bool(0.8):
        kernel_shape = [min(k, n or 1) for k, n in zip(kernel_shape, x.shape[2:], strict=True)]
    auto_pad = graph.choose(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = [graph.random.randrange(k if pads_within_kernel else k + 2) for k in kernel_shape * 2]
    return {
        "kernel_shape": kernel_shape,
        "strides": graph.draw_optional([graph.choose(1, 1, 2, 2, 3, 5) for _ in range(rank)], 0.7),
        "dilations": graph.draw_optional(graph.draw_integers(1, 3, rank), 0.35),
        "auto_pad": auto_pad,
        "pads": graph.draw_optional(pads, 0.7) if auto_pad in (None, "NOTSET") else None,
    }


@register_ops("MaxPool", is_stable=False)
@register_ops("AveragePool LpPool", rounds=True)
def add_pool(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, _IMAGE_RANKS)
    graph.add_node(
        op,
        x,
        **_draw_window(graph, x, pads_within_kernel=True),
        ceil_mode=graph.draw_flag(),
        count_include_pad=graph.draw_flag(),
        storage_order=graph.draw_flag(),
        p=graph.choose(None, 1, 3),
        output_count=graph.choose(1, 1, 1, 1, 2),
    )


@register_ops("GlobalMaxPool")
@register_ops("GlobalAveragePool GlobalLpPool", rounds=True)
def add_global_pool(graph: GraphBuilder, op: str) -> None:
    graph.add_node(op, graph.get_operand(op, _IMAGE_RANKS), p=graph.choose(None, 1, 3))


@register_ops("LRN", rounds=True)
def add_local_response_norm(graph: GraphBuilder, op: str) -> None:
    coefficients = {name: graph.draw_optional(0.5) for name in ("alpha", "beta", "bias")}
    graph.add_node(op, graph.get_operand(op, (4,)), size=graph.choose(1, 3, 5), **coefficients)


@register_ops("ConvInteger QLinearConv")
@register_ops("Conv ConvTranspose com.microsoft.FusedConv", rounds=True)
def add_convolution(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, _IMAGE_RANKS)
    window, channel_count = _draw_window(graph, x), x.shape[1]
    if IS_BEFORE_1_32 and not channel_count:
        raise RejectedNodeError("a convolution with no input channels may never return")
    group_count = graph.choose(1, 1, 1, 2 - channel_count % 2, channel_count or 1)
    filter_count = group_count * graph.choose(1, 2, 3, 8 if group_count == 1 else 1)
    shape = [filter_count, channel_count // group_count, *window["kernel_shape"]]
    window["kernel_shape"] = graph.draw_optional(window["kernel_shape"])
    window["group"] = group_count if group_count > 1 else graph.draw_optional(1)
    if op == "ConvTranspose":
        shape[:2] = channel_count, filter_count // group_count
        strides = window["strides"] or [1] * (x.rank - 2)
        window["output_padding"] = graph.draw_optional([graph.random.randrange(s) for s in strides])
        lengths = [n * stride for n, stride in zip(x.shape[2:], strides, strict=True)]
        window["output_shape"] = graph.draw_optional(lengths, 0.15)
    if x.dtype.kind == "f":
        bias = graph.draw_optional(graph.add_weight([filter_count], x.dtype))
        inputs = [x, graph.add_weight(shape, x.dtype), bias]
    else:
        inputs = _add_quantized_inputs(graph, op, x, shape)
    window["activation"], window["activation_params"] = graph.choose(
        ("Relu", None), ("LeakyRelu", [0.1]), ("Clip", [-1.0, 2.0]), (None, None)
    )
    result = graph.add_node(op, *inputs, **window)
    if "Fused" in op and graph.draw_bool():
        del graph.nodes[-1]
        graph.add_node(op, *inputs, graph.add_tensor(result.shape, x.dtype), **window)


def _add_quantized_inputs(
    graph: GraphBuilder, op: str, x: Value, weight_shape: list[int]
) -> list[Value | None]:
    # With 7-bit weights, the 16-bit sums of the AVX2 kernels cannot saturate.
    weight = graph.add_array(graph.draw_array(weight_shape, x.dtype) // 2, 0.2)
    zero, weight_zero, output_zero = (graph.add_weight([], x.dtype) for _ in range(3))
    if op == "ConvInteger":
        return [x, weight, graph.draw_optional(zero), graph.draw_optional(weight_zero)]
    return [
        *(x, graph.add_scale([]), zero),
        *(weight, graph.add_scale(graph.choose([], weight_shape[:1])), weight_zero),
        *(graph.add_constant(4, "float32"), output_zero),
        graph.draw_optional(graph.add_weight(weight_shape[:1], "int32")),
    ]


@register_ops("DeformConv", rounds=True)
def add_deformable_convolution(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (4,))
    window = _draw_window(graph, x)
    del window["auto_pad"]
    group_count, offset_group_count = (graph.choose(1, 2 - x.shape[1] % 2) for _ in range(2))
    height, width = window["kernel_shape"]
    weight = graph.add_weight([2, x.shape[1] // group_count, height, width], x.dtype)
    lengths = graph.add_node("Conv", x, weight, group=group_count, **window).shape[2:]
    del graph.nodes[-1]
    tap_count = offset_group_count * height * width
    offsets = graph.numpy_random.normal(size=[x.shape[0], 2 * tap_count, *lengths])
    graph.add_node(
        op,
        x,
        weight,
        graph.add_array(offsets.astype(x.dtype), 0.8),
        graph.draw_optional(graph.add_weight([2], x.dtype)),
        graph.draw_optional(graph.add_tensor([x.shape[0], tap_count, *lengths], x.dtype)),
        group=group_count,
        offset_group=offset_group_count,
        **window,
    )


@register_ops("GridSample", rounds=True)
def add_grid_sample(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (4, 4, 5))
    shape = [x.shape[0], *graph.draw_integers(1, 6, x.rank - 2), x.rank - 2]
    prefix = "bi" * (graph.opset < 20)
    graph.add_node(
        op,
        x,
        graph.add_array(graph.numpy_random.normal(size=shape).astype(x.dtype), 0.8),
        align_corners=graph.draw_flag(),
        mode=graph.choose(None, "nearest", f"{prefix}linear", f"{prefix}cubic"),
        padding_mode=graph.choose(None, "zeros", "border", "reflection"),
    )


@register_ops("Resize", rounds=True)
def add_resize(graph: GraphBuilder, op: str) -> None:
    x = graph.get_operand(op, (1, 2, 3, 4, 4, 4, 5))
    mode = graph.choose(None, "nearest", "linear", "linear", "cubic")
    is_nearest = mode in (None, "nearest")
    factors = [
        graph.choose(1, 1, 2, 2, 3, 4, 0.5, 1.5, 0.7, 1.03, 1 / 3)
        if axis >= x.rank - 2 or (is_nearest and graph.draw_bool(0.3))
        else 1
        for axis in range(x.rank)
    ]
    axes = graph.draw_optional(graph.draw_axes(x.rank), 0.3) if graph.opset >= 18 else None
    resized_axes = axes or range(x.rank)
    has_sizes = graph.opset >= 11 and graph.draw_bool(0.4)
    transformation = graph.choose(
        *(None, None, "half_pixel", "pytorch_half_pixel", "asymmetric", "asymmetric"),
        *("align_corners", "half_pixel_symmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    )
    empty = np.empty(0, np.float32) if graph.opset < 13 or graph.draw_bool(0.2) else None
    bounds = [
        graph.choose(*options) for options in ((0, 0, 0.2), (1, 1, 1.2)) for _ in resized_axes
    ]
    scales = np.array([factors[axis] for axis in resized_axes], np.float32)
    sizes = [max(int(x.shape[axis] * factors[axis]), 1) for axis in resized_axes]
    policy = graph.choose(None, None, "stretch", "not_larger", "not_smaller")
    y = graph.add_node(
        op,
        x,
        roi=np.array(bounds, np.float32) if transformation == "tf_crop_and_resize" else empty,
        scales=empty if has_sizes else scales,
        sizes=sizes if has_sizes else None,
        axes=axes,
        mode=mode,
        coordinate_transformation_mode=transformation,
        nearest_mode=graph.choose(None, "round_prefer_ceil", "floor", "ceil"),
        antialias=None if is_nearest else graph.draw_flag(),
        cubic_coeff_a=graph.draw_optional(-0.5),
        exclude_outside=graph.draw_flag() if mode == "cubic" else None,
        extrapolation_value=graph.draw_optional(2.0),
        keep_aspect_ratio_policy=policy if has_sizes else None,
    )
    if not is_nearest and y.tolerance:
        # A float32 coordinate loses precision as it grows, and a tile's coordinates are smaller.
        y.tolerance += 2**-22 * max(x.shape) * compute_magnitude(x.array)
