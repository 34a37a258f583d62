import numpy as np
import pytest
import torch

import bigsafe
from tests.support.gpu_checks import assert_refused_before_any_launch, create_random_tensor

cupy = pytest.importorskip("cupy")
cublas = pytest.importorskip("cupy_backends.cuda.libs.cublas")
sgemv = pytest.importorskip("bigsafe.probe.run_cupy").sgemv
CUDA_TYPES = {torch.float16: 2, torch.bfloat16: 14, torch.float32: 0}
LOWERED_LIMIT = 2**31 - 2  # A lowered limit overrides the evidence that verifies a call.


def run_gemm(a, b, c, alpha=1.0, beta=0.0, transa=0, transb=0, scalars=np):
    """Each row of a tensor is one of cuBLAS's columns."""
    scales = scalars.array([alpha, beta], "float32")
    address = scales.ctypes.data if scalars is np else scales.data.ptr
    left, right, result = ((t.data_ptr(), CUDA_TYPES[t.dtype], t.stride(0)) for t in (a, b, c))
    sizes = c.shape[1], c.shape[0], a.shape[transa]
    handle = cupy.cuda.device.get_cublas_handle()
    cublas.setPointerMode(handle, scalars is cupy)
    try:
        operands = address, *left, *right, address + 4, *result
        cublas.gemmEx(handle, transa, transb, *sizes, *operands, cublas.CUBLAS_COMPUTE_32F, -1)
    finally:
        cublas.setPointerMode(handle, 0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_huge_leading_dimensions(interleaved, events):
    m, n, k, ld = 1024, 100, 3072, 52_301_824
    buffers = [
        torch.full((n, ld), torch.nan, dtype=torch.half, device="cuda")
        for _ in range(1 if interleaved else 2)
    ]
    a = create_random_tensor(k, m)
    b = buffers[0][:, :k].copy_(create_random_tensor(n, k))
    c = buffers[-1][:, k : k + m]
    expected = b.float() @ a.float()
    with bigsafe.override(limit=LOWERED_LIMIT):
        assert_refused_before_any_launch(lambda: run_gemm(a, b, c))
        run_gemm(a, b, c)
    torch.testing.assert_close(c.float(), expected, rtol=2e-3, atol=0.1)
    assert [event.action for event in events] == ["raised", "chunked"]
    b.fill_(torch.nan), c.fill_(torch.nan)
    assert all(buffer.isnan().all() for buffer in buffers)


def test_leading_dimension_past_the_byte_limit():
    a, c = create_random_tensor(4096, 4096), create_random_tensor(8, 4096)
    b = torch.empty_strided((8, 4096), (2**30 + 64, 1), dtype=torch.half, device="cuda").normal_()
    run_gemm(a, b, c)
    torch.testing.assert_close(c.float(), b.float() @ a.float(), rtol=2e-3, atol=0.1)


def test_gemv_with_a_huge_increment(events):
    matrix, x = (
        create_random_tensor(*shape, dtype=torch.float32) for shape in ((4097, 1024), (1024,))
    )
    y = torch.full((4097, 2**20), torch.nan, device="cuda")
    sgemv(*map(cupy.from_dlpack, (matrix, x, y[:, 0])))
    torch.testing.assert_close(y[:, 0], matrix @ x, rtol=1e-4, atol=1e-3)
    assert y[:, 1:].isnan().all()
    assert [(event.op, event.action) for event in events] == [("cublas.sgemv", "chunked")]


@pytest.mark.parametrize("scalars", [np, cupy])
@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(("transa", "transb"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("sizes", [(37, 21, 9), (5, 3, 700), (70, 1, 1)])
def test_tiles_under_a_lowered_limit(sizes, transa, transb, dtype, scalars, events):
    m, n, k = sizes
    a, b, padded = (
        create_random_tensor(rows, columns + 3, dtype=dtype)
        for rows, columns in ((m, k) if transa else (k, m), (k, n) if transb else (n, k), (n, m))
    )
    a, b, expected = a[:, :-3], b[:, :-3], padded.double()
    product = (b.T if transb else b).double() @ (a.T if transa else a).double()
    expected[:, :m] = 0.5 * product + 2 * expected[:, :m]
    with bigsafe.override(limit=64):
        run_gemm(a, b, padded[:, :m], 0.5, 2, transa, transb, scalars)
    torch.testing.assert_close(padded, expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-3)
    assert [event.action for event in events] == ["chunked"]


def test_example_with_the_other_runtimes_absent(python, pytestconfig):
    script = f"""
        import runpy, sys
        sys.modules["torch"] = sys.modules["onnxruntime"] = None
        runpy.run_path({str(pytestconfig.rootpath / "examples/raw_gemm.py")!r})
    """
    assert python(script).stdout.startswith(f"last column: {[float(i) for i in range(8)]}\n")
