"""Runs a CuPy expression on torch's memory."""

import re
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch
from cupy.cuda.device import get_cublas_handle
from cupy_backends.cuda.libs import cublas
from torch import Tensor
from torch.utils.dlpack import from_dlpack

Array = Any  # cupy.ndarray, or an object with the same layout attributes
_CUDA_TYPES = {2: 2, 4: 0}  # cudaDataType of the floats, by item size
_ALPHA_BETA = np.array([1, 0], np.float32)


def build_cublas_arguments(name: str, x: Array, weight: Array, y: Array) -> dict[str, int]:
    """For y = x @ weight. Row-major matrices are cuBLAS's transposes, so the operands are swapped.

    For a GEMV, `x` is the matrix, and `weight` and `y` are vectors with any strides.
    """
    values = {"handle": 0, "alpha": _ALPHA_BETA.ctypes.data, "beta": _ALPHA_BETA[1:].ctypes.data}
    if name.endswith("gemv"):
        values |= {"trans": 1, "m": x.shape[1], "n": x.shape[0]}
        operands = {"a": x, "x": weight, "y": y}
    else:
        values |= {"transa": 0, "transb": 0, "m": y.shape[-1], "n": y.shape[-2], "k": x.shape[-1]}
        values |= {"computetype": cublas.CUBLAS_COMPUTE_32F, "algo": cublas.CUBLAS_GEMM_DEFAULT}
        operands = {"a": weight, "b": x, "c": y}
    for letter, array in operands.items():
        *outer, step = (stride // array.itemsize for stride in array.strides)
        values |= {letter: array.data.ptr, f"{letter}type": _CUDA_TYPES[array.itemsize]}
        values |= {f"ld{letter}": outer[-1]} if outer else {f"inc{letter}": step}
        values |= {f"stride{letter}": outer[0], "batchcount": array.shape[0]} if outer[1:] else {}
    return values


def call_cublas(name: str, x: Array, weight: Array, y: Array) -> Array:
    binding = getattr(cublas, name)
    values = build_cublas_arguments(name, x, weight, y) | {"handle": get_cublas_handle()}
    names = re.findall(r"(\w+)[,)]", binding.__doc__.partition("\n")[0])
    binding(*(values[parameter.lower()] for parameter in names))
    return y


gemm_ex, sgemv = partial(call_cublas, "gemmEx"), partial(call_cublas, "sgemv")


def run_cupy(code: str, inputs: list[Tensor], sizes: dict[str, Any], poisoned: list[Tensor]) -> Any:
    # Poison the blocks of CuPy's pool that the op will allocate.
    nbytes = [tensor.nbytes for tensor in poisoned]
    poisoned.clear()
    if sum(nbytes) > 2**30:
        torch.cuda.empty_cache()
    for block in [cupy.cuda.alloc(size) for size in nbytes]:
        block.memset(255, block.mem.size)
    block = None
    arrays = {f"x{i}": cupy.from_dlpack(x) for i, x in enumerate(inputs)}
    names = {"cupy": cupy, "cublas": call_cublas, "gemm_ex": gemm_ex, "sgemv": sgemv}
    results = eval(code, names | sizes | arrays)
    return [from_dlpack(r) for r in (results if isinstance(results, tuple) else [results])]
