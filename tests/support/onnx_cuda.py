"""ONNX Runtime sessions on torch's device memory."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from tests.support import onnx_models

BINDING_DTYPES = {
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
}
CUDA = "CUDAExecutionProvider"
needs_cuda_provider = pytest.mark.skipif(
    CUDA not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)


def create_cuda_session(model):
    model = onnx_models.create_session(model, [(CUDA, {"use_tf32": 0})])
    assert model.get_providers()[0] == CUDA
    return model


def bind_tensors(model, x, shape=None):
    """Return a function that runs `model` on `x`, and its output tensor, prefilled with NaN."""
    y = torch.full(x.shape if shape is None else shape, torch.nan, dtype=x.dtype, device="cuda")
    dtype = BINDING_DTYPES[x.dtype]
    binding = model.io_binding()
    binding.bind_input("x", "cuda", 0, dtype, x.shape, x.data_ptr())
    binding.bind_output(model.get_outputs()[0].name, "cuda", 0, dtype, y.shape, y.data_ptr())
    torch.cuda.synchronize()
    return lambda: model.run_with_iobinding(binding), y


def run_on_device(model, x, shape=None):
    run, y = bind_tensors(model, x, shape)
    run()
    return y
