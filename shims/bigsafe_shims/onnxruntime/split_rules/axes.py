"""Maps the input axes of a node to its output axes, at the sizes of one run.

Unlike a batch split, a region can slice a weight, rewrite a shape input and read a tile's halo.
The signatures are in rules.py. This module adds what depends on sizes: windows and reshapes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from math import prod
from typing import NamedTuple

from bigsafe.planning.calls import Axes, Shape
from bigsafe.planning.split_rules import MismatchError, Rule

from ..shape_inference.constant_propagation import RESHAPE_OPS
from ..shape_inference.overrides import get_paddings
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.spatial_shapes import get_resized_axes, has_same_padding, read_windows
from ..shape_inference.symbolic_shapes import InferredNode
from . import rules
from .allow_lists import RepairKind, is_allowed
from .independence import has_seeded_draws

_MAX_RESIZE_FILTER_WIDTH = 3


class SlidingWindow(NamedTuple):
    """An axis along which the op is shift-invariant."""

    stride: Fraction  # input elements per output element
    halo: int  # input elements from a tile's edge within which the results are invalid


class AxisMapping(NamedTuple):
    labels: list[Axes]  # of each input, then of each output
    windows: dict[str, SlidingWindow]
    shape_input: int | None = None  # the input that must hold the shape of the output chunk


def map_axes(node: InferredNode, resolved: ResolvedShapes) -> AxisMapping | None:
    has_shapes = (resolved.get_shape(tensor) is not None for tensor in node.tensors if tensor)
    if has_seeded_draws(node) or not all(has_shapes):
        return None
    shapes = [resolved.get_shape(tensor) or () for tensor in node.tensors]
    mapping = None
    if is_allowed(RepairKind.AXIS_MAPPING, node.node):
        try:
            params = resolved.resolve_params(node)
            mapping = _MAPPERS[node.node.op](replace(node, params=params), shapes)
        except MismatchError:
            pass  # The rule may still apply to the batch.
        except (LookupError, TypeError):
            return None  # An argument depends on data.
    if mapping is None and (labels := resolved.label_axes(node)):
        mapping = AxisMapping(labels, {})
    if mapping is None or mapping.shape_input is not None:
        return mapping
    # An op cannot compute a slice of an axis that none of its inputs has.
    input_labels = {label for axes in mapping.labels[: len(node.inputs)] for label in axes}
    labels = [tuple(a if a in input_labels else None for a in axes) for axes in mapping.labels]
    return mapping._replace(labels=labels)


def _map_by_rule(
    rule: Rule,
    node: InferredNode,
    shapes: list[Shape],
    windows: Sequence[SlidingWindow | None] = (),
) -> AxisMapping:
    """`windows` describes the last axes of the first input and of the first output."""
    operands = [s if tensor else None for s, tensor in zip(shapes, node.tensors, strict=True)]
    input_count = len(node.inputs)
    labels = rules.compute_labels(rule, operands[:input_count], operands[input_count:], {})
    names = tuple(window and f"s{i}" for i, window in enumerate(windows))
    for index in (0, input_count):
        labels[index] = (*labels[index][: len(shapes[index]) - len(names)], *names)
    window_by_label = {n: window for n, window in zip(names, windows, strict=True) if n and window}
    return AxisMapping(labels, window_by_label, rules.SHAPE_INPUTS.get(node.node.op))


def _map_layer(node: InferredNode, shapes: list[Shape]) -> AxisMapping:
    op, params, windows = node.node.op, node.params, []
    kernel_shape = shapes[1][2:] if "Conv" in op else params.get("kernel_shape")
    for window in read_windows(params, kernel_shape) if kernel_shape is not None else ():
        extent, stride = window.extent, window.stride
        explicit_padding = max(window.head_padding, window.tail_padding)
        padding = extent // 2 if has_same_padding(params) else explicit_padding
        if op == "ConvTranspose":
            windows.append(SlidingWindow(Fraction(1, stride), -(-(extent + padding) // stride) + 1))
        else:
            halo = padding + stride - 1 + stride * params.get("ceil_mode", 0)
            windows.append(SlidingWindow(Fraction(stride), halo))
    signature = rules.REGION_SIGNATURES[op]
    if params.get("group", 1) != 1:  # The output channels of a grouped convolution are not split.
        signature = signature.replace("m", "_")
    return _map_by_rule(Rule(signature), node, shapes, windows)


def _map_pad(node: InferredNode, shapes: list[Shape]) -> AxisMapping:
    windows: list[SlidingWindow | None] = [SlidingWindow(Fraction(1), 0)] * len(shapes[0])
    for axis, amounts in get_paddings(len(windows), node.params).items():
        # A reflection needs its source elements in what remains after a negative padding.
        halo = max(*amounts, 0) - min(*amounts, 0) + 1
        windows[axis] = None if node.params["mode"] == "wrap" else SlidingWindow(Fraction(1), halo)
    return _map_by_rule(Rule("* -> *"), node, shapes, windows)


def _map_resize(node: InferredNode, shapes: list[Shape]) -> AxisMapping:
    params, x, y = node.params, shapes[0], shapes[-1]
    mode = params.get("coordinate_transformation_mode", "asymmetric")
    axes = get_resized_axes(len(x), params)
    factors = [Fraction(m, n or 1) for n, m in zip(x, y, strict=True)]
    stretches = params.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    # A chunk's shape can replace `sizes` only if that lists every axis in order.
    replaces_sizes = bool(params.get("sizes")) and stretches and axes == list(range(len(x)))
    scales = factors if replaces_sizes else params.get("scales") or [None] * len(axes)
    scale_by_axis = dict(zip(axes, scales, strict=True))
    truncates = rules.interpolates_integers(params)
    windows: list[SlidingWindow | None] = [None] * len(x)
    for axis, factor in enumerate(factors):
        is_integral = factor == scale_by_axis.get(axis, 1) and factor.is_integer() and factor > 0
        if not is_integral or (truncates and factor.numerator.bit_count() > 1):
            continue
        if factor == 1 and mode in rules.IDENTITY_RESIZE_MODES:
            windows[axis] = SlidingWindow(Fraction(1), int(truncates))
        elif mode in rules.SHIFT_INVARIANT_MODES:
            windows[axis] = SlidingWindow(1 / factor, _MAX_RESIZE_FILTER_WIDTH)
    mapping = _map_by_rule(Rule("* -> *"), node, shapes, windows)
    return mapping if replaces_sizes else mapping._replace(shape_input=None)


def _map_reshape(node: InferredNode, shapes: list[Shape]) -> AxisMapping:
    """An axis is preserved if its length and the product of the preceding lengths both are."""
    keys = {i: [f"{prod(shapes[i][:a])} {n}" for a, n in enumerate(shapes[i])] for i in (0, -1)}
    shared = {key for key in keys[0] if key in keys[-1] and not key.endswith(" 1")}
    labels: list[Axes] = [(None,) * len(shape) for shape in shapes]
    for index in keys:
        labels[index] = tuple(key if key in shared else None for key in keys[index])
    return AxisMapping(labels, {}, shape_input=1)


_MAPPERS: dict[str, Callable[[InferredNode, list[Shape]], AxisMapping]] = {
    **dict.fromkeys(rules.REGION_SIGNATURES, _map_layer),
    **dict.fromkeys(RESHAPE_OPS, _map_reshape),
    "ConstantOfShape": partial(_map_by_rule, Rule("* -> ...")),
    "Expand": partial(_map_by_rule, rules.RULES["Expand"]),
    "Identity": partial(_map_by_rule, Rule("... -> ...")),
    "Pad": _map_pad,
    "Resize": _map_resize,
}
