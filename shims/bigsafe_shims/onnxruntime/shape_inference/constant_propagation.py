"""Propagates the values of the small tensors from which a graph computes its shapes."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from bigsafe.planning.split_rules import Params

from ..loading.graph import FLOAT_TYPES, MAX_VALUE_ELEMENTS, VALUE_TYPES, Tensor
from .symbolic_dims import Dim, SymbolicDims, is_formula, is_nonnegative, simplify_dim

# The value of a data-dependent tensor. Using it as a number or a list raises TypeError.
UNKNOWN: Any = object()
RESHAPE_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_POLYNOMIAL_OPS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
_ELEMENTWISE_TEMPLATES = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "Div": "{} / {}",
    "Pow": "pow({}, {})",
    "Mod": "{} % {}",
    "Neg": "-{}",
    "Abs": "abs{}",
    "Ceil": "ceil{}",
    "Floor": "floor{}",
    "Round": "round{}",
    "Sqrt": "sqrt{}",
    "Reciprocal": "1 / {}",
    "Relu": "max({}, 0)",
    "Max": "max({}, {})",
    "Min": "min({}, {})",
    "Sum": "{} + {}",
    "Cast": "{}",
    "Not": "not {}",
    "And": "{} and {}",
    "Or": "{} or {}",
    "Equal": "{} == {}",
    "Less": "{} < {}",
    "Greater": "{} > {}",
    "LessOrEqual": "{} <= {}",
    "GreaterOrEqual": "{} >= {}",
    "Where": "{1} if {0} else {2}",
}
# Floats are rounded as the runtime rounds, since a Ceil may follow.
_CONVERSIONS: dict[int, str] = {
    TensorProto.BOOL: "bool",
    TensorProto.FLOAT16: "float16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
}
# A Slice runs to the end of the axis for these values of `ends`, in either direction.
OPEN_ENDS = 2**31 - 1, 2**63 - 1
_VARIADIC_OPS = ("Max", "Min", "Sum")
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}


@np.errstate(all="ignore")
def fold_constants(
    op: str, inputs: Sequence[Tensor | None], output: Tensor, params: Params, dims: SymbolicDims
) -> NDArray[np.object_] | None:
    """Return the value of a node's only `output`, or None if it is not propagated."""
    shape = output.shape
    if shape is None or output.dtype not in VALUE_TYPES:
        return None
    if any(map(is_formula, shape)) or prod(shape) > MAX_VALUE_ELEMENTS:
        return None
    try:
        result = _evaluate_op(op, inputs, output, params, dims)
        return None if result is None else np.array(result, dtype=object).reshape(shape)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None  # An index is itself a formula, or the arithmetic has no finite result.


def _evaluate_op(
    op: str, inputs: Sequence[Tensor | None], output: Tensor, params: Params, dims: SymbolicDims
) -> Any:
    if not inputs or (first := inputs[0]) is None:
        return None
    if op in ("Shape", "Size") and first.shape is not None:
        shape = first.shape[params.get("start") : params.get("end")]
        return shape if op == "Shape" else simplify_dim(prod(shape))
    if op == "CastLike":
        op, inputs = "Cast", inputs[:1]
    if any(tensor.value is None for tensor in inputs if tensor):
        return None
    values: list[Any] = [tensor.value if tensor else None for tensor in inputs]

    def apply_op(name: str, *operands: Any) -> Any:
        function = _build_scalar_function(name, first.dtype, output.dtype, params, dims)
        return np.frompyfunc(function, len(operands), 1)(*operands)

    match op:
        case _ if op in RESHAPE_OPS:
            return values[0]
        case _ if op in _VARIADIC_OPS:
            return reduce(lambda a, b: apply_op(op, a, b), values)
        case _ if op in _ELEMENTWISE_TEMPLATES:
            return apply_op(op, *values)
        case _ if op in _REDUCTIONS and prod(output.shape or ()) == 1:
            return reduce(lambda a, b: apply_op(_REDUCTIONS[op], a, b), values[0].flat)
        case "Clip":
            low, high = params.get("min"), params.get("max")
            result = values[0] if low is None else apply_op("Max", values[0], low)
            return result if high is None else apply_op("Min", result, high)
        case "Concat":
            return np.concatenate(values, params["axis"])
        case "Gather":
            return np.take(values[0], values[1].astype(np.int64), params["axis"])
        case "Slice":
            return values[0][build_slice_index(params, values[0].shape)]
        case "Transpose":
            return values[0].transpose(params.get("perm"))
        case "Expand":
            return np.broadcast_to(values[0], output.shape or ())
        case "ConstantOfShape":
            fill = params["value"].value.item() if "value" in params else 0.0
            return np.full(output.shape or (), fill, dtype=object)
        case "Range":
            start, _, delta = (value.item() for value in values)
            return [start + i * delta for i in range(prod(output.shape or ()))]
    return None


def get_scalar(value: Any) -> Dim:
    """Return the only element of `value`, which is a scalar or a nested list."""
    return get_scalar(value[0]) if isinstance(value, list) else value


def list_slices(params: Params, rank: int) -> list[tuple[int, slice]]:
    """Return each axis that a Slice node slices, with its unclamped slice."""
    starts = params["starts"]
    axes = params.get("axes") or range(len(starts))
    steps = params.get("steps") or [1] * len(starts)
    selections = map(slice, starts, params["ends"], steps)
    return list(zip((range(rank)[axis] for axis in axes), selections, strict=True))


def is_prefix_slice(selection: slice) -> bool:
    return bool(selection.start == 0 and selection.step == 1 and is_nonnegative(selection.stop))


def clamp_slice(length: int, start: int, stop: int, step: int) -> slice:
    """Return the Python slice that selects what a Slice node does on an axis of `length`."""
    return slice(max(start, -length), None if stop in OPEN_ENDS else stop, step)


def build_slice_index(params: Params, shape: Sequence[int]) -> tuple[slice, ...]:
    """Return the NumPy index that is equivalent to a Slice node on an array of `shape`."""
    index = [slice(None)] * len(shape)
    for axis, selection in list_slices(params, len(shape)):
        index[axis] = clamp_slice(shape[axis], selection.start, selection.stop, selection.step)
    return tuple(index)


def _build_scalar_function(
    op: str, input_dtype: int, output_dtype: int, params: Params, dims: SymbolicDims
) -> Callable[..., Dim]:
    is_integral = input_dtype not in FLOAT_TYPES and output_dtype not in FLOAT_TYPES
    template = _ELEMENTWISE_TEMPLATES[op]
    if op == "Div" and is_integral:
        template = "div({}, {})"
    elif op == "Mod" and params["fmod"]:
        template = "fmod({}, {})"
    template = _CONVERSIONS.get(output_dtype, "int") + "(" + template + ")"

    def evaluate_scalar(*operands: Dim) -> Dim:
        if is_integral and op in _POLYNOMIAL_OPS:
            return simplify_dim(_POLYNOMIAL_OPS[op](*operands))  # type: ignore[operator]
        if is_integral and op == "Cast" and TensorProto.BOOL not in (input_dtype, output_dtype):
            return operands[0]
        if op == "Where" and not is_formula(operands[0]):
            return operands[1] if operands[0] else operands[2]
        if is_integral and op == "Equal" and input_dtype != TensorProto.BOOL:
            difference = operands[0] - operands[1]
            if is_formula(difference) and difference.is_zero is not None:
                return bool(difference.is_zero)
        return dims.define(template, *operands)

    return evaluate_scalar
