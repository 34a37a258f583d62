"""Every GEMM and GEMV binding under a lowered limit, against the same call unguarded."""

import re

import numpy as np
import pytest

import bigsafe
from bigsafe_shims.cublas.hooks import normalize_name, parse_parameters

cupy = pytest.importorskip("cupy")
MODULES = {"cupy": "cupy_backends.cuda.libs.cublas", "nvmath": "nvmath.bindings.cublas"}
DTYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128", "g": "float32"}
CUDA_TYPES = {"float32": 0, "complex64": 4, "int8": 3, "int32": 10}
BATCH = 3


class Arguments:
    """Arguments for any binding, by parameter name. The padding around C must not change."""

    def __init__(self, name, m, n, k, trans=(0, 0), inc=(1, 1), beta=2, types=None, shared=False):
        types = types or [DTYPES[name[0]]] * 3
        self.name, self.buffers = name, []
        self.scalars = np.array([3, beta] * 2, types[2])
        sizes = {"m": m, "n": n, "k": k, "trans": trans[0], "transa": trans[0], "transb": trans[1]}
        self.values = sizes | {"incx": inc[0], "incy": inc[1], "batchcount": BATCH, "algo": -1}
        self.values |= {"handle": cupy.cuda.device.get_cublas_handle()}
        self.values |= {"computetype": 72 if types[2] == "int32" else 68}
        self.values |= {
            "alpha": (address := self.scalars.ctypes.data),
            "beta": address + self.scalars.itemsize,
        }
        side, rng = -(-max(m, n, k) // 4) * 4 + 4, np.random.default_rng(0)
        for names, dtype in zip(("a", "bx", "cy"), types, strict=True):
            parts = rng.integers(-3, 4, (2, BATCH, side, side))
            values = (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)
            array = cupy.asarray(values * np.nan if names == "cy" and not beta else values)
            pointers = cupy.asarray(np.array([matrix.data.ptr for matrix in array], np.uint64))
            self.buffers += [pointers, array]
            for x in names:
                stride = 0 if shared and x == "a" else side * side
                self.values |= {x: array.data.ptr, f"{x}array": pointers.data.ptr, f"ld{x}": side}
                self.values |= {f"stride{x}": stride, f"{x}type": CUDA_TYPES.get(dtype)}
        self.values |= {"groupcount": 2, "groupsize": [2, 1]}
        self.values |= {f"{x}array": [self.values[x]] * 2 for x in (*sizes, "lda", "ldb", "ldc")}
        self.values |= {f"{x}array": self.values[x] for x in ("alpha", "beta")}

    def call_binding(self, module):
        binding = getattr(module, self.name)
        binding(*(self.values[normalize_name(name)] for name in parse_parameters(binding)))
        return self.buffers[-1].get()


def check_binding(module, events, name, *sizes, **options):
    with bigsafe.override(mode="off"):
        expected = Arguments(name, *sizes, **options).call_binding(module)
    with bigsafe.override(limit=100):
        actual = Arguments(name, *sizes, **options).call_binding(module)
    np.testing.assert_array_equal(actual, expected, name)  # Small integers sum exactly.
    assert [event.action for event in events] == ["chunked"], name
    events.clear()


@pytest.fixture(params=MODULES)
def module(request):
    cupy.cuda.device.get_cublas_handle()  # Loads the library.
    return pytest.importorskip(MODULES[request.param])


def find_bindings(module, pattern):
    names = [name for name in dir(module) if re.match(pattern, name)]
    assert len(names) >= 4
    return names


def test_every_gemm(module, events):
    for name in find_bindings(module, "[sdcz]?gemm"):
        for trans, beta in (((0, 0), 2), ((2, 0), 0), ((1, 2), 1)):
            check_binding(module, events, name, 21, 9, 13, trans=trans, beta=beta)


def test_every_gemv(module, events):
    for name in find_bindings(module, "[sdcz]gemv"):
        # Only the plain forms take negative increments.
        sign = 1 if "batched" in name else -1
        for trans, inc, beta in ((0, (1, 1), 2), (1, (3, sign * 2), 0), (2, (sign, 5), 1)):
            check_binding(module, events, name, 21, 13, 1, trans=(trans, 0), inc=inc, beta=beta)


def test_matrix_broadcast_over_the_batch(module, events):
    (name,) = (n for n in dir(module) if normalize_name(n) == "sgemmstridedbatched")
    check_binding(module, events, name, 4, 3, 2, shared=True)


def test_integers(module, events):
    (name,) = (n for n in dir(module) if normalize_name(n) == "gemmex")
    check_binding(module, events, name, 24, 8, 32, trans=(1, 0), types=["int8", "int8", "int32"])


def test_keywords_and_numpy_sizes_are_checked(module):
    values = Arguments("sgemm", 2, 3, 2).values | {"ldb": np.int32(2**30), "n": np.int32(4)}
    arguments = {name: values[normalize_name(name)] for name in parse_parameters(module.sgemm)}
    with bigsafe.override(mode="strict"):
        for args, kwargs in ((arguments.values(), {}), ((), arguments)):
            with pytest.raises(bigsafe.IndexOverflowError, match=r"cublas\.sgemm"):
                module.sgemm(*args, **kwargs)
    with pytest.raises(TypeError):
        module.sgemm(1, 2)


def test_other_forms_of_arguments(module, events):
    name = "sgemm_grouped_batched" if hasattr(module, "get_stream") else "sgemm"
    expected = Arguments(name, 21, 9, 13).call_binding(module)
    arguments = Arguments(name, 21, 9, 13)
    arguments.values |= {"a": arguments.buffers[1].data, "alphaarray": [3, 2], "betaarray": [2, 3]}
    with bigsafe.override(limit=100):
        np.testing.assert_array_equal(arguments.call_binding(module), expected)
    assert [event.action for event in events] == ["chunked"]


def test_nvmath_repair_uses_the_handles_stream(events):
    nvmath = pytest.importorskip(MODULES["nvmath"])
    expected = Arguments("sgemm", 21, 9, 13).call_binding(nvmath)
    arguments = Arguments("sgemm", 21, 9, 13)
    stream, handle = cupy.cuda.Stream(non_blocking=True), nvmath.create()
    nvmath.set_stream(handle, stream.ptr)
    arguments.values["handle"], a = handle, arguments.buffers[1]
    original_a, scratch = a.copy(), cupy.empty(2**28, np.float32)
    a.fill(0)
    cupy.cuda.Device().synchronize()
    with stream:
        for _ in range(200):
            scratch.fill(1)
        a[...] = original_a
    with bigsafe.override(limit=100):
        arguments.call_binding(nvmath)
    stream.synchronize()
    np.testing.assert_array_equal(arguments.buffers[-1].get(), expected)
    assert [event.action for event in events] == ["chunked"]


def test_cublaslt_refuses_a_huge_leading_dimension():
    lt = pytest.importorskip("nvmath.bindings.cublasLt")
    cupy.cuda.device.get_cublas_handle()
    for layout in ((4096, 8, 4096), (2**30, 1, 2**30), (100, 1, 2**30), (2**16, 2**16, 2**16)):
        lt.matrix_layout_destroy(lt.matrix_layout_create(2, *layout))
    assert "65536" in bigsafe.status().guards["nvmath.cublasLt"].gaps[-1]
    with pytest.raises(bigsafe.IndexOverflowError, match="ltMatmul"):
        lt.matrix_layout_create(2, 4096, 8, 2**30 + 64)
