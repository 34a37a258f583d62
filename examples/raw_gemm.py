"""A raw cuBLAS GEMM with a row stride of 2 GiB. It needs CuPy and 18 GiB of GPU memory.

With BIGSAFE_MODE=off, cuBLAS 13.1 fails on it.
"""

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

import bigsafe

ROWS, WIDTH, STRIDE = 8, 4096, 2**30 + 64
FLOAT16 = 2

x = cupy.empty((ROWS, STRIDE), np.float16)[:, :WIDTH]
x[...] = cupy.arange(ROWS)[:, None]
weight, y = cupy.full((WIDTH, WIDTH), 1 / WIDTH, np.float16), cupy.empty((ROWS, WIDTH), np.float16)
alpha, beta = np.ones(1, np.float32), np.zeros(1, np.float32)

# y = x @ weight. cuBLAS is column-major, so the operands are swapped.
cublas.gemmEx(
    *(cupy.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_N),
    *(WIDTH, ROWS, WIDTH, alpha.ctypes.data),
    *(weight.data.ptr, FLOAT16, WIDTH),
    *(x.data.ptr, FLOAT16, STRIDE),
    *(beta.ctypes.data, y.data.ptr, FLOAT16, WIDTH),
    *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
)
print("last column:", y[:, -1].get().tolist())
for event in bigsafe.events():
    print(event.action, event.op, "because of its", event.quantity)
