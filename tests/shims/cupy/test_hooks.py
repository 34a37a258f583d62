"""The tests of the CuPy and cuBLAS guards, and of the kernels, that need no device."""

from pathlib import Path

import numpy as np
import pytest
import torch

import bigsafe

cupy = pytest.importorskip("cupy")


def make_array(*shape, dtype="int8"):
    """Return an array at a fake device address, which must never be accessed."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(2**40, nbytes, None, device_id=0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


LONG_AXIS = 2**32 + 8


@pytest.mark.parametrize(
    "call",
    [
        lambda: (
            make_array(2, LONG_AXIS, dtype="float32") @ make_array(LONG_AXIS, 1, dtype="float32")
        ),
        lambda: make_array(50_000, 2) @ make_array(2, 50_000),
        lambda: make_array(2, 20_000_000) @ make_array(20_000_000, 2),
        lambda: cupy.inner(make_array(2, 17_000_000), make_array(3, 17_000_000)),
        lambda: cupy.matmul(make_array(3, 50_000, 2), make_array(2, 50_000)),
        lambda: cupy.dot(make_array(10_000_000, 3), make_array(3, 3)),
        lambda: make_array(50_000, 2).dot(b=make_array(2, 50_000)),
        lambda: cupy.tensordot(make_array(500, 100, 2), make_array(2, 50_000), 1),
        lambda: cupy.inner(
            make_array(2, LONG_AXIS, dtype="float16"), make_array(1, LONG_AXIS, dtype="float16")
        ),
    ],
)
def test_strict_mode_refuses_a_product_before_any_device_access(call):
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError) as raised:
        call()
    assert str(raised.value).startswith("cupy.matmul is too large")
    assert f"Called from {__file__}" in str(raised.value)


@pytest.mark.parametrize("concatenate", [cupy.stack, cupy.concatenate, cupy.array, cupy.asarray])
def test_strict_mode_refuses_to_concatenate_views_with_a_huge_stride(concatenate):
    wide = make_array(3, 2**29 + 8, dtype="float32")
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        concatenate([wide[:, column] for column in range(9)])


@pytest.mark.parametrize("mode", ["off", "strict"])
@pytest.mark.skipif(torch.cuda.is_available(), reason="the arrays have no backing memory")
def test_small_take_calls_cupys_kernel(mode):
    with bigsafe.override(mode=mode), pytest.raises(RuntimeError, match=r"(?i)cuda|driver"):
        make_array(3, 5).take(make_array(7, dtype="int32"), axis=1, out=make_array(3, 7))


def test_strict_mode_refuses_a_take_whose_block_is_past_the_limit():
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError) as raised:
        make_array(2, 5, 4).take(
            make_array(2**29 + 1, dtype="int32"), axis=1, out=make_array(2, 2**29 + 1, 4)
        )
    assert raised.value.event.shapes == ((2, 5, 4), (2**29 + 1,), (2, 2**29 + 1, 4))


@pytest.mark.parametrize("length", [1, 2, 7, 100])
def test_quantile_positions_equal_numpys_for_every_method_that_cupy_has(length):
    from bigsafe_shims.cupy.quantiles import METHODS

    q = np.linspace(0, 1, 41)
    for method, compute_positions in METHODS.items():
        expected = np.quantile(np.arange(float(length)), q, method=method)
        np.testing.assert_allclose(compute_positions(q, length), expected, atol=1e-12)
    order = cupy._statistics.order
    assert getattr(order, "_QUANTILE_PARAMS", {}).keys() <= METHODS.keys()


def test_unknown_argument_is_passed_to_cupy():
    with pytest.raises(TypeError, match=r"^dot\(\) got an unexpected keyword argument 'new'"):
        make_array(2, 2).dot(make_array(2, 2), new=1)


def test_every_nvmath_product_is_guarded():
    cublas = pytest.importorskip("nvmath.bindings.cublas")
    products = [name for name in dir(cublas) if "gemm" in name or "gemv" in name]
    unguarded = [name for name in products if not hasattr(getattr(cublas, name), "__wrapped__")]
    assert unguarded == ["uint8gemm_bias"]


@pytest.mark.parametrize("architecture", ["75", "90"])
@pytest.mark.parametrize(
    ("file", "instance"),
    [
        ("rows.cu", "softmax<Layout<bfloat16, 8, 64, 1, 9, true>, false>"),
        ("rows.cu", "normalize<Layout<float64, 2, 512, 1, 0, true>, true, 1, 1>"),
        (
            "elementwise.cu",
            "elementwise<Add, 2, 8, 1, Contiguous<float16>, Contiguous<float16>, "
            "Strided<float16, 2>>",
        ),
        (
            "elementwise.cu",
            "elementwise<Copy, 2, 1, 4, Contiguous<int8>, Strided<int8, 2, Indexed<int64, 0>>>",
        ),
        ("gemm.cu", "multiply<int8, uint32, int8>"),
    ],
)
def test_kernels_compile_for_old_and_new_devices(file, instance, architecture):
    sources = Path(bigsafe.__file__).with_name("kernels")
    source = "\n".join((sources / name).read_text() for name in ("common.cuh", file))
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, file, [], [])
    nvrtc.addNameExpression(program, instance)
    nvrtc.compileProgram(program, ["--std=c++17", f"-arch=sm_{architecture}", "-default-device"])
    assert nvrtc.getLoweredName(program, instance).encode() in nvrtc.getCUBIN(program)
