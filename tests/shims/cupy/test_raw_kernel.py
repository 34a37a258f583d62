"""The RawKernel guard, on the PTX that NVRTC generates. None of this needs a device."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import bigsafe
from bigsafe import settings

cupy = pytest.importorskip("cupy")
from bigsafe_shims.cupy.raw_kernel.checker import RawKernelChecker, Source, compile_ptx  # noqa: E402

CODE = (Path(__file__).parents[2] / "support/raw_samples.cu").read_text()
SOURCE = Source(CODE, name_expressions=("fill<int>", "fill<size_t>"))
BLOCK_SIZE = 256


@pytest.fixture(autouse=True, scope="module")
def _nvrtc():
    try:
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        pytest.skip(f"needs NVRTC: {error}")


def create_fake_array(n, dtype="int8"):
    """Return an array of `n` elements over memory that is never accessed."""
    memory = cupy.cuda.UnownedMemory(2**40, n * np.dtype(dtype).itemsize, None, device_id=0)
    return cupy.ndarray(n, dtype, cupy.cuda.MemoryPointer(memory, 0))


def check_launch(name, block_count, *arguments, source=SOURCE):
    RawKernelChecker(name, source, "90").check_launch(
        (block_count,), (BLOCK_SIZE,), arguments, settings.get_settings()
    )
    assert not [gap for gap in get_gaps() if f".{name}:" in gap and source is SOURCE]


def get_gaps():
    return bigsafe.status().guards["cupy.RawKernel"].gaps


def is_refused(*arguments, **options):
    try:
        check_launch(*arguments, **options)
    except bigsafe.IndexOverflowError:
        return True
    return False


def is_refused_at(name, n, dtype="int8", **options):
    return is_refused(name, -(-n // BLOCK_SIZE), create_fake_array(n, dtype), n, **options)


@pytest.mark.parametrize(
    ("name", "dtype", "max_safe_size"),
    [
        ("narrow_grid_stride", "int8", 2**30),
        ("narrow_signed", "int8", 2**31),
        ("narrow_unsigned", "int8", 2**32),
        ("narrow_size", "int8", 2**31 - 1),
        ("narrow_cast", "int8", 2**31),
        ("narrow_bytes", "float32", 2**30),
    ],
)
def test_refusal_starts_at_the_first_overflowing_size(name, dtype, max_safe_size):
    assert not is_refused_at(name, max_safe_size, dtype)
    assert is_refused_at(name, max_safe_size + 1, dtype)


def test_grid_stride_loop_passes_on_a_grid_that_keeps_it_in_range():
    assert not is_refused("narrow_grid_stride", 1024, create_fake_array(2 * 10**9), 2 * 10**9)


@pytest.mark.parametrize("name", ["wide_grid_stride", "wide_hash", "wide_math"])
@pytest.mark.parametrize("n", [12 * 10**8, 3 * 10**9, 10**10])
def test_64_bit_kernels_pass(name, n):
    assert not is_refused_at(name, n, "float32" if name == "wide_math" else "int8")


@pytest.mark.parametrize("name", re.findall(r"KERNEL (\w+)\(char\* x, const int\* table", CODE))
@pytest.mark.parametrize("rows", [2**21 - 8, 2**22 + 8])
def test_row_kernels(name, rows):
    refused = is_refused(
        name,
        rows,
        create_fake_array(rows * 1024),
        create_fake_array(rows, "int32"),
        rows,
        np.int32(1024),
    )
    assert refused == (name.startswith("narrow") and rows > 2**21)


def test_binary_search_is_refused_only_if_its_midpoint_can_overflow():
    ends = create_fake_array(2, "int32")
    assert not is_refused("search_by_sum", 1, create_fake_array(2**30), ends)
    assert is_refused("search_by_sum", 1, create_fake_array(2 * 10**9), ends)
    assert not is_refused("search_by_difference", 1, create_fake_array(2 * 10**9), ends, 2 * 10**9)


@pytest.mark.parametrize(
    ("name", "safe_sizes", "unsafe_sizes"),
    [
        ("narrow_grid_stride", (1024, 2 * 10**9, 2 * 10**9), (2**22, 2 * 10**9, 2 * 10**9)),
        ("narrow_size", (1024, 2**31, 2**31 - 1), (1024, 2**31, 2**31)),
        ("search_by_sum", (1, 2**30, None), (1, 2 * 10**9, None)),
    ],
)
def test_safe_launch_cache_does_not_match_other_launches(name, safe_sizes, unsafe_sizes):
    checker = RawKernelChecker(name, SOURCE, "90")

    def check_sizes(block_count, size, n):
        checker.check_launch(
            (block_count,),
            (BLOCK_SIZE,),
            (create_fake_array(size), n or create_fake_array(2, "int32")),
            settings.get_settings(),
        )

    check_sizes(*safe_sizes)
    check_sizes(*safe_sizes)
    with pytest.raises(bigsafe.IndexOverflowError):
        check_sizes(*unsafe_sizes)


@pytest.mark.parametrize("seed", [2**32 - 5, 2**60 + 7])
def test_large_seed_is_not_treated_as_a_size(seed):
    assert not is_refused("seeded", 4, create_fake_array(1000), seed, 1000)


def test_address_passed_as_an_integer():
    assert is_refused("narrow_rows", 2**22, 2**40, 2**41, 2**22, 1024)
    assert not is_refused("narrow_rows", 2**20, 2**40, 2**41, 2**20, 1024)


def test_view_of_a_large_array_is_checked_against_its_own_span():
    rows = create_fake_array(2**33)[: 2**30]
    assert not is_refused(
        "narrow_gather", 2**20, rows, create_fake_array(2**20, "int32"), 2**20, 1024
    )


def test_template_instances_are_checked_separately():
    narrow, wide = sorted(re.findall(r"\.entry (_Z4fill\w+)", compile_ptx(SOURCE, "90")))
    assert is_refused_at(narrow, 12 * 10**8)
    assert not is_refused_at(wide, 12 * 10**8)


@pytest.mark.parametrize("options", [{"options": ("-G",)}, {"backend": "nvcc"}])
def test_debug_and_nvcc_builds(options):
    if "backend" in options and not cupy.cuda.get_nvcc_path():
        pytest.skip("needs nvcc")
    source = Source(CODE, **options)
    assert is_refused_at("narrow_grid_stride", 12 * 10**8, source=source)
    assert not is_refused_at("wide_grid_stride", 12 * 10**8, source=source)


def test_ptx_file_is_checked_and_cubin_is_recorded_as_unchecked(tmp_path):
    (tmp_path / "k.ptx").write_text(compile_ptx(SOURCE, "90"))
    assert is_refused_at("narrow_signed", 2**32, source=Source(None, str(tmp_path / "k.ptx")))
    program = cupy.cuda.compiler._NVRTCProgram("__global__ void k() {}", method="cubin")
    (tmp_path / "k.cubin").write_bytes(program.compile(("-arch=sm_90",))[0])
    binary = Source(None, str(tmp_path / "k.cubin"))
    assert not is_refused_at("k", 2**32, source=binary)
    assert "cupy.RawKernel.k: it was loaded as machine code" in get_gaps()
    with bigsafe.override(mode="strict"):
        assert is_refused_at("k", 2**32, source=binary)


def test_message_names_the_kernel_and_line(events):
    line = CODE.splitlines().index("    i += blockDim.x * gridDim.x;") + 1
    with pytest.raises(bigsafe.IndexOverflowError, match=f"line {line} of") as error_info:
        check_launch("narrow_grid_stride", 4_687_500, create_fake_array(12 * 10**8), 12 * 10**8)
    assert "BIGSAFE_ALLOW=cupy.RawKernel.narrow_grid_stride " in str(error_info.value)
    assert events == [error_info.value.event]
    assert (events[0].shapes, events[0].value) == (((12 * 10**8,),), 24 * 10**8 - 1)


@pytest.mark.parametrize(
    ("overrides", "actions"),
    [
        ({"mode": "report"}, ["reported"]),
        ({"mode": "off"}, []),
        ({"allow": "cupy.RawKernel.narrow_signed"}, []),
    ],
)
def test_settings_that_allow_the_launch(overrides, actions, events):
    with bigsafe.override(**overrides):
        assert not is_refused_at("narrow_signed", 2**32)
    assert [event.action for event in events] == actions


def test_lowered_limit():
    with bigsafe.override(limit=4096):
        assert is_refused_at("narrow_signed", 8192)
        assert not is_refused_at("narrow_signed", 4096)
        assert not is_refused_at("wide_grid_stride", 8192)


class RawKernelSubclass(cupy.RawKernel):
    def __call__(self, *arguments):
        return super().__call__(*arguments)


@pytest.mark.parametrize("kernel_class", [cupy.RawKernel, RawKernelSubclass])
@pytest.mark.parametrize(
    "clone_kernel", [copy.copy, lambda kernel: pickle.loads(pickle.dumps(kernel))]
)
def test_every_kernel_object_is_guarded_and_keeps_its_type(kernel_class, clone_kernel, monkeypatch):
    # Without a device, CuPy cannot tell the target architecture.
    monkeypatch.setattr(cupy.cuda.compiler, "_get_arch", lambda: "90")
    kernel = clone_kernel(kernel_class(CODE, "narrow_size"))
    assert type(kernel) is kernel_class
    with pytest.raises(bigsafe.IndexOverflowError):
        kernel((1,), (1,), (None, 2**31))


def test_class_stays_immutable():
    with pytest.raises(TypeError, match="immutable"):
        cupy.RawKernel.extra = 1
