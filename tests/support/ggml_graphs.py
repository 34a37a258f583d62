"""Builds and computes real ggml graphs. Importing this skips where ggml-python is missing."""

import ctypes
from contextlib import ExitStack

import numpy as np
import pytest

ggml = pytest.importorskip("ggml", reason="needs ggml-python, which .ci/native installs")

IS_AFFECTED = ggml.ggml_version() == b"0.15.2"
GGML_TYPES = {np.float32: ggml.GGML_TYPE_F32, np.float16: ggml.GGML_TYPE_F16}
REPORTED_SHAPE = (8192, 176384)  # ne = [176384, 8192]


class GraphBuilder(ExitStack):
    """A context for tensors that have no memory until they are allocated or bound to an array."""

    def __init__(self, backend=None):
        super().__init__()
        self.context = ggml.ggml_init(ggml.ggml_init_params(2**24, None, True))
        self.backend = backend or ggml.ggml_backend_cpu_init()
        self.callback(ggml.ggml_free, self.context)
        self.callback(ggml.ggml_backend_free, self.backend)
        self._aliased_arrays = []

    def create_tensor(self, shape, ggml_type=ggml.GGML_TYPE_F32):
        return ggml.ggml_new_tensor_4d(self.context, ggml_type, *(*shape[::-1], 1, 1, 1)[:4])

    def wrap_array(self, array, tensor=None):
        """Return a tensor that aliases `array`, with its strides."""
        tensor = tensor or self.create_tensor(array.shape, GGML_TYPES[array.dtype.type])
        tensor.contents.data = array.ctypes.data
        tensor.contents.nb[: array.ndim] = array.strides[::-1]
        self._aliased_arrays.append(array)
        return tensor

    def apply_op(self, name, *arguments):
        return getattr(ggml, f"ggml_{name}")(self.context, *arguments)

    def build_graph(self, result):
        graph = ggml.ggml_new_graph(self.context)
        ggml.ggml_build_forward_expand(graph, result)
        return graph

    def allocate(self):
        buffer = ggml.ggml_backend_alloc_ctx_tensors(self.context, self.backend)
        assert buffer
        self.callback(ggml.ggml_backend_buffer_free, buffer)

    def compute(self, result):
        assert ggml.ggml_backend_graph_compute(self.backend, self.build_graph(result)) == 0

    def create_scheduler(self, *other_backends):
        backends = (ctypes.c_void_p * (1 + len(other_backends)))(self.backend, *other_backends)
        scheduler = ggml.ggml_backend_sched_new(backends, None, len(backends), 2048, False, True)
        self.callback(ggml.ggml_backend_sched_free, scheduler)
        return scheduler


def view_array(tensor):
    """Return a view of a contiguous fp32 tensor on the CPU."""
    pointer = ctypes.cast(tensor.contents.data, ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tensor.contents.ne[: ggml.ggml_n_dims(tensor)][::-1])
