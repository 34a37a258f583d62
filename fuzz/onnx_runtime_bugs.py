"""Recognizes the cases in which ONNX Runtime's own result is no reference.

tests/shims/onnxruntime/test_runtime_bugs.py shows each class without bigsafe.
"""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from fuzz.onnx_builder import IS_BEFORE_1_32, Array, EvaluatedNode

# Raised only if the repair matches the nodes as ONNX Runtime runs them one at a time.
GRAPH_DIFFERS_FROM_NODES = "a graph's result differs from that of its nodes run one at a time"
_EXTREMUM_OPS = {
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "GlobalMaxPool",
    "ReduceMax",
    "ReduceMin",
}
# For each op, the axis of its first input that it sums over.
_INNER_AXES = {
    **dict.fromkeys(("GRU", "LSTM", "RNN"), -1),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"), -1),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), 1),
}


def _get_inputs(node: EvaluatedNode) -> list[Array]:
    return [value.array for value in node.inputs if value]


def _compares_nan(node: EvaluatedNode) -> bool:
    return node.proto.op_type in _EXTREMUM_OPS and any(np.isnan(x).any() for x in _get_inputs(node))


def _has_empty_inner_axis(node: EvaluatedNode) -> bool:
    axis = _INNER_AXES.get(node.proto.op_type)
    return axis is not None and _get_inputs(node)[0].shape[axis] == 0


def _returns_keys_at_value_width(node: EvaluatedNode) -> bool:
    return len(node.outputs) > 1 and len(set(node.attributes.get("qkv_hidden_sizes", ()))) > 1


def _interpolates_non_finite_values(node: EvaluatedNode) -> bool:
    interpolates = node.proto.op_type == "Resize" and node.attributes.get("mode") in (
        "linear",
        "cubic",
    )
    return interpolates and not np.isfinite(_get_inputs(node)[0]).all()


def _stashes_double_from_first_axis(node: EvaluatedNode) -> bool:
    options = node.proto.op_type, node.attributes.get("axis"), node.attributes.get("stash_type")
    return options == ("LayerNormalization", 0, TensorProto.DOUBLE) and len(node.outputs) > 1


def _overflows_integer_power(node: EvaluatedNode) -> bool:
    if node.proto.op_type != "Pow" or node.outputs[0].dtype.kind == "f":
        return False
    base, exponent = (array.astype(np.float64) for array in _get_inputs(node))
    # Past 2**53, std::pow also rounds a power that int64 can hold.
    return bool((np.abs(base) ** exponent > min(np.iinfo(node.outputs[0].dtype).max, 2**53)).any())


def _takes_double_log_softmax_of_non_finite_values(node: EvaluatedNode) -> bool:
    x = _get_inputs(node)[0]
    return node.proto.op_type == "LogSoftmax" and x.dtype == np.float64 and not np.isfinite(x).all()


def _returns_mean_of_infinity(node: EvaluatedNode) -> bool:
    returns_mean = node.proto.op_type == "LayerNormalization" and len(node.outputs) > 1
    return returns_mean and bool(np.isinf(_get_inputs(node)[0]).any())


def _sums_large_integers(node: EvaluatedNode) -> bool:
    x = _get_inputs(node)[0]
    is_sum = node.proto.op_type in ("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum")
    return is_sum and x.dtype.kind in "iu" and bool(np.abs(x.astype(np.float64)).sum() > 2**53)


def _normalizes_with_infinite_scale(node: EvaluatedNode) -> bool:
    is_instance_norm = node.proto.op_type == "InstanceNormalization"
    return is_instance_norm and bool(np.isinf(_get_inputs(node)[1]).any())


def _masks_every_key_of_a_row(node: EvaluatedNode) -> bool:
    mask_index = {"Attention": 3, "MultiHeadAttention": 4}.get(node.proto.op_type, len(node.inputs))
    mask = next(iter(node.inputs[mask_index:]), None)
    if not (node.proto.domain and mask) or "mask_filter_value" in node.attributes:
        return False
    if mask.rank > 1:
        return bool((mask.array <= 0).all(-1).any())
    ends, starts = np.split(mask.array, [len(_get_inputs(node)[0])])
    return bool((ends <= (starts if starts.size else 0)).any())


def _expands_one_to_zero(node: EvaluatedNode) -> bool:
    if node.proto.op_type != "Expand":
        return False
    pairs = zip(_get_inputs(node)[0].shape[::-1], node.outputs[0].shape[::-1], strict=False)
    return (1, 0) in pairs


def _reduces_empty_tensor_along_negative_axis(node: EvaluatedNode) -> bool:
    if not node.proto.op_type.startswith(("Reduce", "Arg")):
        return False
    x, *arguments = _get_inputs(node)
    axes = (
        arguments[0] if arguments else node.attributes.get("axes", node.attributes.get("axis", 0))
    )
    return x.size == 0 and bool(np.any(np.less(axes, 0)))


def _wraps_more_than_once(node: EvaluatedNode) -> bool:
    if (node.proto.op_type, node.attributes.get("mode")) != ("Pad", "wrap") or len(node.inputs) < 2:
        return False
    x, pads, *others = _get_inputs(node)
    lengths = np.take(x.shape, others[-1]) if len(node.inputs) > 3 else np.array(x.shape)
    pads = pads.reshape(2, -1)
    return bool((pads > lengths + np.minimum(pads, 0).sum(0)).any())


RUNTIME_BUGS: dict[str, Callable[[EvaluatedNode], bool]] = {
    "a maximum or minimum depends on the position of a NaN": _compares_nan,
    "an integer or recurrent product with k = 0 is left unwritten": _has_empty_inner_axis,
    "Attention misplaces present keys that are narrower than values": _returns_keys_at_value_width,
    "Resize spreads non-finite values along an unscaled axis": _interpolates_non_finite_values,
    "LayerNormalization drops the axes of double statistics": _stashes_double_from_first_axis,
    "an integer Pow that overflows depends on the exponent's shape": _overflows_integer_power,
    "a double LogSoftmax ignores a NaN sum": _takes_double_log_softmax_of_non_finite_values,
    "the mean of LayerNormalization depends on the position of inf": _returns_mean_of_infinity,
    "an integer sum past 2**53 is rounded": _sums_large_integers,
    "InstanceNormalization turns an infinite scale into NaN": _normalizes_with_infinite_scale,
    "a fully masked row has its scores rounded to 2**-10": _masks_every_key_of_a_row,
    "the optimizer removes an Expand from length 1 to length 0": _expands_one_to_zero,
}
if IS_BEFORE_1_32:
    RUNTIME_BUGS |= {
        "an empty reduction ignores negative axes": _reduces_empty_tensor_along_negative_axis,
        "Pad reads out of bounds when it wraps more than once": _wraps_more_than_once,
    }


def _multiplies_transpose_by_vector(nodes: Sequence[EvaluatedNode]) -> bool:
    transposes = [node.outputs[0] for node in nodes if node.proto.op_type == "Transpose"]
    products = (node for node in nodes if node.proto.op_type == "MatMul")
    return any(node.inputs[0] in transposes and _get_inputs(node)[1].ndim == 1 for node in products)


def find_runtime_bug(nodes: Sequence[EvaluatedNode]) -> str | None:
    """Return the class of bug that affects one of `nodes`, if there is one."""
    if _multiplies_transpose_by_vector(nodes):
        return "a Transpose that is fused into a matrix-vector product is ignored"
    return next((bug for bug, affects in RUNTIME_BUGS.items() if any(map(affects, nodes))), None)
