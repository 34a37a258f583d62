"""Output shapes of the ops that the library infers only approximately, or not at all."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

from onnx import TensorProto

from bigsafe.planning.split_rules import Params

from ..loading.graph import FLOAT_TYPES
from .adapter import Inputs, OutputType
from .constant_propagation import (
    OPEN_ENDS,
    UNKNOWN,
    clamp_slice,
    get_scalar,
    is_prefix_slice,
    list_slices,
)
from .symbolic_dims import Dim, Dims, SymbolicDims, is_formula, is_nonnegative, simplify_dim


def _multiply_nonzero(lengths: Iterable[int]) -> int:
    return prod(filter(None, lengths))


def _infer_reshape(shape: Dims, params: Params, dims: SymbolicDims) -> Iterable[Dim]:
    target = list(params["shape"])
    for axis, dim in enumerate(target):
        if axis < len(shape) and not params.get("allowzero"):
            if dim == 0:
                target[axis] = shape[axis]
            elif is_formula(dim) and not is_nonnegative(dim):
                target[axis] = dims.define("{} or {}", dim, shape[axis])

    def resolve_dim(axis: int, dim: Dim) -> Dim:
        if is_nonnegative(dim):
            return dim
        others = tuple(target[:axis] + target[axis + 1 :])
        inferred_dim = dims.floor_divide(prod(shape), prod(others))
        may_have_zero = any(n == 0 or (is_formula(n) and n not in shape) for n in others)
        if params.get("allowzero") and may_have_zero and dims.are_known((*shape, *others)):
            # Beside a length of 0, the runtime infers -1 from the other lengths of both shapes.
            fields = inferred_dim, prod(others), dims.capture(_multiply_nonzero), shape, others
            inferred_dim = dims.define(
                "{0} if {1} else {2}({3}) // {2}({4})", *fields, nonnegative=True
            )
        if is_formula(dim):
            return dims.define("{0} if {0} >= 0 else {1}", dim, inferred_dim, nonnegative=True)
        return inferred_dim

    return map(resolve_dim, range(len(target)), target)


def _infer_slice(shape: Dims, params: Params, dims: SymbolicDims) -> Iterable[Dim]:
    result = list(shape)
    for axis, selection in list_slices(params, len(shape)):
        start, stop, step = selection.start, selection.stop, selection.step
        if is_prefix_slice(selection):
            if stop not in (*OPEN_ENDS, shape[axis]):
                result[axis] = dims.define_min(shape[axis], stop)
        else:
            fields = shape[axis], start, stop, step, dims.capture(clamp_slice)
            template = "len(range{0}[{4}({0}, {1}, {2}, {3})])"
            if is_nonnegative(step) and not is_formula(stop) and stop != OPEN_ENDS[0]:
                template = "len(range{}[{}:{}:{}])"  # Equivalent here, and readable in reports.
            result[axis] = dims.define(template, *fields, nonnegative=True)
    return result


def get_paddings(rank: int, params: Params) -> dict[int, tuple[Dim, Dim]]:
    """Return the head and tail padding of each axis that a Pad node changes."""
    axes, pads = params.get("axes") or range(rank), params["pads"]
    pairs = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return {range(rank)[axis]: (a, b) for axis, a, b in pairs if a != 0 or b != 0}


def _infer_pad(shape: Dims, params: Params, dims: SymbolicDims) -> Iterable[Dim]:
    paddings = get_paddings(len(shape), params)
    return (dim + sum(paddings.get(axis, ())) for axis, dim in enumerate(shape))


def _infer_range(shape: Dims, params: Params, dims: SymbolicDims) -> Iterable[Dim]:
    start, limit, delta = (get_scalar(params[name]) for name in ("start", "limit", "delta"))
    if params["input_dtype"] not in FLOAT_TYPES and delta == 1 and is_nonnegative(limit - start):
        return [limit - start]
    return [dims.define("max(ceil({} / {}), 0)", limit - start, delta, nonnegative=True)]


SHAPE_FUNCTIONS: dict[str, Callable[[Dims, Params, SymbolicDims], Iterable[Dim]]] = {
    "Reshape": _infer_reshape,
    "Slice": _infer_slice,
    "Pad": _infer_pad,
    "Range": _infer_range,
    "Expand": lambda shape, params, dims: dims.broadcast_shapes(shape, params["shape"]),
    "ConstantOfShape": lambda shape, params, dims: list(params["input"]),
}
_SHAPE_ARGUMENTS = ("shape", "starts", "ends", "axes", "steps", "pads", "start", "limit", "delta")


def _infer_rank(op: str, inputs: Inputs) -> int | None:
    """Return the rank of an output whose dimensions are data-dependent."""
    data, last = (tensor.shape if tensor else None for tensor in (inputs[0], inputs[-1]))
    if op in ("Pad", "Range", "Slice"):
        return 1 if op == "Range" else None if data is None else len(data)
    if not last or is_formula(last[0]) or (op == "Expand" and data is None):
        return None
    return int(max(last[0], len(data or ()) if op == "Expand" else 0))


def infer_output(op: str, inputs: Inputs, params: Params, dims: SymbolicDims) -> OutputType:
    first: Any = inputs[0]
    dtype = first.dtype
    if op == "ConstantOfShape":
        dtype = params["value"].dtype if "value" in params else TensorProto.FLOAT
    # For Expand, "input" is the data, not a shape.
    names = _SHAPE_ARGUMENTS if op == "Expand" else (*_SHAPE_ARGUMENTS, "input")
    if first.shape is None or any(params.get(name) is UNKNOWN for name in names):
        rank = _infer_rank(op, inputs)
        return dtype, None if rank is None else tuple(dims.create_unknown() for _ in range(rank))
    shape = SHAPE_FUNCTIONS[op](first.shape, params, dims)
    return dtype, tuple(map(simplify_dim, shape))
