"""Nodes that one of the 64-bit CUDA kernels runs in one launch, which is faster than chunks."""

import logging
from functools import cache, partial
from math import prod

from onnx import TensorProto

from bigsafe.eventlog import log_once
from bigsafe.kernels.view import View

from ..execution.buffers import Device
from ..shape_inference.resolved_shapes import ResolvedShapes
from ..shape_inference.symbolic_shapes import InferredNode
from ..split_rules.allow_lists import RepairKind, is_allowed
from ..split_rules.rules import list_softmax_axes
from .array_fallbacks import Fallback, FallbackOperands, unpack_gather

_FLOATS = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE
_SOFTMAXES = {"Softmax": "softmax", "LogSoftmax": "log_softmax"}
_NORMS = {
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "SimplifiedLayerNormalization": "rms_norm",
}
_ARITIES = {
    **dict.fromkeys(("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal"), 1),
    **dict.fromkeys(("Relu", "Sigmoid", "Sqrt", "Tanh"), 1),
    **dict.fromkeys(("Add", "Div", "Max", "Min", "Mul", "Sub"), 2),
    "Clip": 3,
}
KERNEL_OPS = {f"onnx.{op}" for op in (*_SOFTMAXES, *_NORMS, *_ARITIES, "Gather")}
# Weights are copied from the host in each run.
_MAX_WEIGHT_ELEMENTS = 2**22


@cache
def can_compile(device: Device) -> bool:
    """CuPy may be installed without a compiler that supports `device`."""
    try:
        import cupy

        from bigsafe.kernels.launch import get_kernel

        with cupy.cuda.Device(device.device_id):
            get_kernel("gemm.cu", "multiply<bool, bool, bool>", 1)
    except Exception as error:
        log_once(logging.WARNING, f"chunking ONNX nodes, because CuPy raised {error!r}")
        return False
    return True


def find_kernel(node: InferredNode, sizes: ResolvedShapes) -> Fallback | None:
    op, inputs = node.node.op, list(filter(None, node.inputs))
    shapes = [shape for tensor in inputs if (shape := sizes.get_shape(tensor)) is not None]
    if (
        not is_allowed(RepairKind.KERNEL, node.node)
        or len(shapes) != len(node.inputs)
        or any(t.proto and sizes.count_elements(t) > _MAX_WEIGHT_ELEMENTS for t in inputs)
    ):
        return None
    if op == "Gather":
        return _run_gather
    (x, *others), dtype = shapes, inputs[0].dtype
    if dtype not in _FLOATS or any(tensor and tensor.dtype != dtype for tensor in node.tensors):
        return None
    if op in _ARITIES:
        return partial(_run_elementwise, op) if len(shapes) == _ARITIES[op] else None
    if op in _SOFTMAXES:
        axes = [axis % len(x) for axis in list_softmax_axes([x], node.params)]
        length = prod(x[axis] for axis in axes)
        return partial(_run_rows, _SOFTMAXES[op], length) if prod(x[axes[0] :]) == length else None
    row = x[node.params.get("axis", -1) :]
    return partial(_run_rows, _NORMS[op], prod(row)) if all(s == row for s in others) else None


def _run_elementwise(op: str, operands: FallbackOperands) -> None:
    from bigsafe.kernels.elementwise import apply_op

    apply_op(op, *map(View.from_array, operands.outputs + operands.inputs))


def _run_rows(op: str, length: int, operands: FallbackOperands) -> None:
    from bigsafe.kernels.rows import get_row_kernel

    y, x, *vectors = map(View.from_array, [operands.outputs[0], *operands.inputs])
    kernel = get_row_kernel(op, x.dtype, length, *(view.pointer for view in (x, y, *vectors)))
    kernel(x.pointer, y.pointer, x.size // length, operands.params.get("epsilon", 1e-5))


def _run_gather(operands: FallbackOperands) -> None:
    from bigsafe.kernels.elementwise import gather_slices

    table, indices, y, axis = unpack_gather(operands)
    outer, inner = prod(table.shape[:axis]), prod(table.shape[axis + 1 :])
    out, source = (
        View.from_array(array.reshape(outer, -1, inner), bits=True) for array in (y, table)
    )
    gather_slices(out, source, View.from_array(indices))
