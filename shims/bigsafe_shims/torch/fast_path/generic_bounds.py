"""Cheap, conservative size bounds for any op. A call that passes needs no `Description`."""

from math import prod
from operator import mul

import torch
from torch import Tensor

from bigsafe.planning.limits import LIMITS
from bigsafe.planning.split_rules import MismatchError

from .. import op_tables
from ..describe import list_tensors
from ..overloads import Arguments, Overload

# An op with no rule also has its outputs checked after it runs, so its bound is approximate.
_SAFETY_FACTOR = 8
_MAX_RANK = 5


def compute_strided_extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    strides = tensor.stride()
    span: int = 1 + sum(map(mul, tensor.shape, strides)) - sum(strides)
    return max(tensor.numel(), span)


def compute_max_extent(value: object) -> int:
    """Return the largest element count or span among the tensors in `value`."""
    if isinstance(value, Tensor):
        is_strided = value.layout is torch.strided and not value.is_nested
        return compute_strided_extent(value) if is_strided else value.numel()
    return max(map(compute_max_extent, value), default=0) if isinstance(value, list | tuple) else 0


def is_surely_small(overload: Overload, arguments: Arguments, limit: int) -> bool:
    extent, rule = compute_max_extent(list(arguments.values())), overload.rule
    if rule is None:
        if "conv" in overload.family and "weight" in arguments:
            return max(extent, _bound_convolution_output(arguments)) <= limit
        estimate = 0 if overload.family in op_tables.NO_REPAIR else _estimate_output_size(arguments)
        return max(extent, estimate) * _SAFETY_FACTOR <= limit
    if rule.intermediate_shapes or not rule.signature:
        return not rule.intermediate_shapes and extent <= limit
    shapes = [
        None if arguments[n] is None else tuple(arguments[n].shape)
        for n in overload.tensor_parameters
    ]
    try:
        outputs = rule.compute_output_shapes(shapes, arguments)
    except MismatchError:
        return False
    limit_names = rule.limits + rule.host_limits + rule.conditional_limits(arguments)
    safe_spans = (LIMITS[name].safe_span for name in limit_names)
    return max([extent, *map(prod, outputs)]) <= min([limit, *safe_spans])


def _bound_convolution_output(arguments: Arguments) -> int:
    """Bound the output element count of a backend's convolution, transposed or not."""
    x, weight = arguments["self" if "self" in arguments else "input"], arguments["weight"]
    stride, padding, dilation = (
        max(arguments.get(name) or [1]) for name in ("stride", "padding", "dilation")
    )
    channels = max(len(weight), prod(weight.shape[1:2]) * arguments.get("groups", 1))
    sizes = zip(x.shape[::-1], weight.shape[:1:-1], strict=False)
    lengths = (n * stride + 2 * padding + k * dilation for n, k in sizes)
    return int(len(x) * channels * prod(lengths))


def _estimate_output_size(arguments: Arguments) -> int:
    """Multiply the first input's row count by the longest axis or integer argument."""
    tensors = list_tensors(arguments)
    row_count = prod(tensors[0].shape[:-1]) if tensors else 1
    values = ([value] if type(value) is int else value for value in arguments.values())
    widths = [n for tensor in tensors if tensor.dim() > 1 for n in tensor.shape]
    widths += [prod(v[:_MAX_RANK]) for v in values if type(v) is list and v and type(v[0]) is int]
    return row_count * max(widths, default=1)
