"""Output shapes of the ops whose sizes depend on data, but have a static upper bound."""

from collections.abc import Callable
from math import prod

from onnx import TensorProto

from bigsafe.planning.split_rules import Params

from ..loading.graph import Node
from .adapter import InferenceContext, Inputs, OutputTypes
from .constant_propagation import UNKNOWN, get_scalar, is_prefix_slice, list_slices
from .symbolic_dims import Dim, Dims, SymbolicDims

_INDEX_DTYPE = TensorProto.INT64


def _replace_axis(shape: Dims, axis: int, size: Dim) -> Dims:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _infer_nonzero(context: InferenceContext) -> OutputTypes:
    # The runtime treats a scalar as a vector of one element.
    rank = max(len(context.shapes[0]), 1)
    return [(_INDEX_DTYPE, (rank, context.dims.create_unknown(prod(context.shapes[0]))))]


def _flatten_without_axis(context: InferenceContext) -> tuple[Dims, int]:
    shape, axis = context.shapes[0], context.params.get("axis")
    return ((prod(shape),), 0) if axis is None else (shape, axis)


def _infer_compress(context: InferenceContext) -> OutputTypes:
    shape, axis = _flatten_without_axis(context)
    count = context.dims.create_unknown(shape[axis])
    return [(context.dtypes[0], _replace_axis(shape, axis, count))]


def _infer_unique(context: InferenceContext) -> OutputTypes:
    shape, axis = _flatten_without_axis(context)
    count = context.dims.create_unknown(shape[axis])
    vectors = [(_INDEX_DTYPE, (length,)) for length in (count, shape[axis], count)]
    return [(context.dtypes[0], _replace_axis(shape, axis, count)), *vectors]


def _infer_top_k(context: InferenceContext) -> OutputTypes | None:
    dtypes, shapes, params, dims = context
    k = get_scalar(params["K" if "K" in params else "k"])
    if k is not UNKNOWN and dims.are_known([k]):
        return None
    shape = _replace_axis(shapes[0], params["axis"], dims.create_unknown(shapes[0][params["axis"]]))
    return [(dtypes[0], shape), (_INDEX_DTYPE, shape)]


def _infer_nms(context: InferenceContext) -> OutputTypes:
    return [(_INDEX_DTYPE, (context.dims.create_unknown(prod(context.shapes[1])), 3))]


def _infer_slice(context: InferenceContext) -> OutputTypes | None:
    dtypes, shapes, params, dims = context
    arguments = [params.get(name) or [] for name in ("starts", "ends", "axes", "steps")]
    shape, axes = shapes[0], params.get("axes")
    is_static = all(values is not UNKNOWN and dims.are_known(values) for values in arguments)
    # A prefix has the tighter bound min(size, stop), which the exact formula gives.
    if is_static and all(
        dims.are_known([shape[axis]]) or is_prefix_slice(selection)
        for axis, selection in list_slices(params, len(shape))
    ):
        return None
    if not isinstance(axes, list) or not all(isinstance(axis, int) for axis in axes):
        axes = range(len(shape))
    for axis in axes:
        shape = _replace_axis(shape, axis, dims.create_unknown(shapes[0][axis]))
    return [(dtypes[0], shape)]


_INFERENCE_FUNCTIONS: dict[str, Callable[[InferenceContext], OutputTypes | None]] = {
    "Compress": _infer_compress,
    "NonMaxSuppression": _infer_nms,
    "NonZero": _infer_nonzero,
    "Slice": _infer_slice,
    "TopK": _infer_top_k,
    "Unique": _infer_unique,
}


def infer_bounded_shapes(
    node: Node, inputs: Inputs, params: Params, dims: SymbolicDims
) -> OutputTypes | None:
    """Return None unless the output sizes of `node` depend on data and have a static bound."""
    infer = None if node.domain else _INFERENCE_FUNCTIONS.get(node.op)
    tensors = list(filter(None, inputs))
    if infer is None or any(tensor.shape is None for tensor in tensors):
        return None
    outputs = infer(InferenceContext.from_inputs(tensors, params, dims))
    return outputs and outputs[: len(node.proto.output)]
