"""The 64-bit kernels called directly."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import bigsafe
from tests.support.gpu_checks import (
    ABOVE_2_32,
    assert_rows_match,
    create_random_tensor,
    create_view,
)

kernel_cases = pytest.importorskip("tests.support.kernel_cases", reason="needs CuPy")
elementwise, gemm, rows = kernel_cases.elementwise, kernel_cases.gemm, kernel_cases.rows


@pytest.fixture(autouse=True)
def unguarded():
    with bigsafe.override(mode="off"), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("case", kernel_cases.CASES, ids=kernel_cases.format_case_id)
def test_small_case(case):
    case()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_finds_nothing(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    result = subprocess.run(
        [*command, sys.executable, "-m", kernel_cases.__name__], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-3000:]
    assert f"{len(kernel_cases.CASES)} cases" in result.stdout


def make_nans(*shape, dtype=torch.half):
    return torch.full(shape, torch.nan, dtype=dtype, device="cuda")


def assert_matches_in_float32(actual, function, *inputs):
    def compute_reference(*chunks):
        upcast = (x.float() if x.is_floating_point() else x for x in chunks)
        return function(*upcast).to(actual.dtype)

    assert_rows_match(actual, compute_reference, *inputs, tolerance=torch.finfo(actual.dtype).eps)


@pytest.mark.parametrize(
    ("op", "length"),
    [
        *[("softmax", 65), ("log_softmax", 262_143), ("log_softmax", 3_000_000)],
        *[("layer_norm", 1001), ("layer_norm", 65_536), ("rms_norm", 4096)],
    ],
)
def test_rows_past_2_32(op, length):
    x = create_random_tensor(ABOVE_2_32 // length, length)
    weight, bias = create_random_tensor(2, length).unbind()
    y, vectors = make_nans(*x.shape), [weight.data_ptr(), bias.data_ptr() * (op == "layer_norm")]
    kernel = rows.get_row_kernel(op, "float16", length, x.data_ptr(), y.data_ptr(), *vectors)
    kernel(x.data_ptr(), y.data_ptr(), len(x), 1e-5)
    arguments = {
        "layer_norm": ([length], weight.float(), bias.float()),
        "rms_norm": ([length], weight.float(), 1e-5),
    }.get(op, [1])
    assert_matches_in_float32(y, lambda x: getattr(functional, op)(x, *arguments), x)


def test_elementwise_past_2_32():
    x = create_random_tensor(ABOVE_2_32 // 1001, 1004, dtype=torch.bfloat16)
    y, row = make_nans(len(x), 1001, dtype=x.dtype), create_random_tensor(1001, dtype=x.dtype)
    elementwise.apply_op("Mul", create_view(y), create_view(x[:, 2:-1]), create_view(row))
    assert_matches_in_float32(y, lambda x: x[:, 2:-1] * row, x)
    elementwise.copy_view(create_view(y), create_view(x[:, 3:]))
    assert torch.equal(y, x[:, 3:])
    contiguous = x.view(-1)[: y.numel()].view(y.shape)
    elementwise.apply_op("Erf", create_view(y), create_view(contiguous))
    assert_matches_in_float32(y, torch.erf, contiguous)


def test_gather_past_2_32():
    table = create_random_tensor(ABOVE_2_32 // 1001, 1001)
    indices = torch.randperm(len(table), device="cuda")
    y = make_nans(*table.shape)
    elementwise.gather_slices(create_view(y[None]), create_view(table[None]), create_view(indices))
    assert_rows_match(y, lambda index_chunk: table[index_chunk], indices, tolerance=0)


def test_product_past_2_32():
    a, b = create_random_tensor(ABOVE_2_32 // 20, 20), create_random_tensor(20, 21)
    c = make_nans(len(a), 21)
    gemm.multiply_matrices(*(create_view(x[None]) for x in (c, a, b)))
    assert_matches_in_float32(c, lambda a: a @ b.float(), a)
