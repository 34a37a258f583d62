"""Reroutes softmax and the row norms to the 64-bit CuPy kernels, on the tensors' own memory."""

import logging
from importlib.util import find_spec
from math import prod

import torch
from torch import Tensor

from bigsafe.eventlog import log_once
from bigsafe.kernels.view import FLOAT_ITEMSIZES, get_opmath_dtype

from ..describe import ShapeStatus
from .request import Request, Run

_KERNELS = {
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "native_layer_norm": "layer_norm",
    "_fused_rms_norm": "rms_norm",
}


def find_reroute(request: Request) -> Run | None:
    op, arguments = _KERNELS.get(request.family), request.arguments
    if op is None or request.call.target.device != "cuda" or request.overload.result_parameters:
        return None
    if request.shape_status is not ShapeStatus.RULE:
        return None
    if "dim" in arguments:
        x, vectors = arguments["self"], []
        axis = arguments["dim"] % x.dim()
        row = x.shape[axis:]
        is_supported = prod(row) == x.shape[axis] and not arguments["half_to_float"]
    else:
        x, row = arguments["input"], tuple(arguments["normalized_shape"])
        vectors = [arguments["weight"], arguments.get("bias")]
        is_supported = all(
            t.is_contiguous() and (t.shape, t.dtype, t.device) == (row, x.dtype, x.device)
            for t in vectors
            if t is not None
        )
    dtype = str(x.dtype).removeprefix("torch.")
    is_supported &= x.is_contiguous() and dtype in FLOAT_ITEMSIZES and not x.is_neg()
    # Loading a kernel is not allowed while a CUDA graph is being captured.
    if not is_supported or torch.cuda.is_current_stream_capturing() or not find_spec("cupy"):
        return None
    try:
        from bigsafe.kernels.launch import use_stream
        from bigsafe.kernels.rows import get_row_kernel

        stream = x.device.index, torch.cuda.current_stream(x.device).cuda_stream
        pointers = [0 if vector is None else vector.data_ptr() for vector in vectors]
        with use_stream(*stream):  # torch aligns the output that it allocates.
            kernel = get_row_kernel(op, dtype, prod(row), x.data_ptr(), 0, *pointers)
    except Exception as error:
        log_once(logging.WARNING, f"chunking {request.call.op}, because CuPy raised {error!r}")
        return None

    def run() -> tuple[Tensor, ...]:
        y, opmath = x.new_empty(x.shape), getattr(torch, get_opmath_dtype(dtype))
        statistics = [x.new_empty(o.shape, dtype=opmath) for o in request.call.outputs[1:]]
        means, rstds = [0, 0, *(tensor.data_ptr() for tensor in statistics)][-2:]
        eps = torch.finfo(opmath).eps if arguments.get("eps") is None else arguments["eps"]
        with use_stream(*stream):
            kernel(x.data_ptr(), y.data_ptr(), x.numel() // prod(row), eps, means, rstds)
        return y, *statistics

    return run
