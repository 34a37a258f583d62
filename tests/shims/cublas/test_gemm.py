"""The checks of raw cuBLAS calls, which need no GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigsafe import policy
from bigsafe.codegen import format_parameter
from bigsafe.settings import Settings
from bigsafe_shims.cublas.describe import Gemm, describe_gemm, format_version
from bigsafe_shims.cublas.fast_path import format_coarse_check, format_span_check

FLOAT16 = 2
DEFAULT_ARGUMENTS = dict.fromkeys(
    ("handle", "trans", "transa", "transb", "alpha", "beta", *"abcxy"), 0
)


def make_gemm(m=1024, n=100, k=3072, lda=1024, ldb=52_301_824, ldc=52_301_824):
    types = dict.fromkeys(("atype", "btype", "ctype"), FLOAT16)
    return Gemm.from_arguments(
        "g",
        DEFAULT_ARGUMENTS | types | {"m": m, "n": n, "k": k, "lda": lda, "ldb": ldb, "ldc": ldc},
    )


def find_hazards(call, version, name="gemmEx"):
    return policy.find_hazards([describe_gemm(name, call, format_version(version))], Settings())


@pytest.mark.parametrize("version", [10000, 10201, 11300, 11402, 11501])
def test_huge_leading_dimensions_are_flagged_on_cublas_10_and_11(version):
    (hazard,) = find_hazards(make_gemm(), version)
    assert (hazard.violation.quantity, hazard.violation.operand.name) == ("span", "B")


def test_contiguous_call_is_not_flagged():
    assert find_hazards(make_gemm(ldb=3072, ldc=1024), 10201) == []


def test_leading_dimension_is_limited_in_bytes():
    (hazard,) = find_hazards(make_gemm(n=2, ldb=2**30 + 64, ldc=1024), 130100)
    assert hazard.violation.quantity == "leading dimension in bytes"
    assert find_hazards(make_gemm(n=2, ldb=2**30 - 64, ldc=1024), 130100) == []


@pytest.mark.parametrize("name", ["sgemm", "gemmEx_64"])
def test_known_bug_applies_to_every_entry_point(name):
    sizes = {"m": 4096, "n": 8, "k": 4096, "lda": 4096, "ldb": 2**29 + 64, "ldc": 4096}
    (hazard,) = find_hazards(Gemm.from_arguments("s", DEFAULT_ARGUMENTS | sizes), 130100, name)
    assert hazard.evidence_match.known_bug.call.op == "cublas.gemmEx"


SIZES = st.integers(1, 40)


@settings(max_examples=300)
@given(st.booleans(), st.booleans(), st.data())
def test_span_check_never_passes_a_call_that_is_past_the_limit(is_gemv, strided, data):
    names = ["m", "n", "lda", *(("incx", "incy") if is_gemv else ("k", "ldb", "ldc"))]
    names += ["batchcount", *(f"stride{x}" for x in ("axy" if is_gemv else "abc"))] * strided
    values = {name: data.draw(SIZES) for name in names}
    for name in values:  # Leading dimensions and strides are padded, and may be negative.
        padding = {"ld": 40, "st": 4000}.get(name[:2], 0)
        sign = data.draw(st.sampled_from([1, -1])) if name[:2] in ("in", "st") else 1
        values[name] = sign * (values[name] + padding)
    values |= {name: data.draw(st.integers(0, 2)) for name in ("trans", "transa", "transb")}
    call = describe_gemm(
        "sgemmStrided" if strided else "sgemm",
        Gemm.from_arguments("s", DEFAULT_ARGUMENTS | values),
        "13",
    )
    max_span = max(operand.span for operand in call.operands)
    source = format_span_check(values)
    assert not eval(source, {"limit": max_span - 1})
    assert eval(source, {"limit": 20 * max_span + 2000})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"ldb": 2**15}, False),
        ({"stridec": 2**29}, False),
        ({"stridea": -1}, False),
        ({"batchcount": np.int32(2**31 - 1)}, False),
    ],
)
def test_coarse_check(changes, expected):
    values = dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldc"), 2**15 - 1) | {"batchcount": 3}
    values |= dict.fromkeys(("stridea", "strideb", "stridec"), 2**28) | changes
    parameters = {name: format_parameter(index) for index, name in enumerate(values)}
    assert (
        eval(format_coarse_check(parameters), {str(parameters[n]): values[n] for n in values})
        == expected
    )


def test_invalid_call_is_passed_to_cublas():
    assert make_gemm(lda=8) is None


@pytest.mark.parametrize("incy", [2**20, -(2**20)])
def test_span_includes_increments(incy):
    sizes = {"trans": 1, "m": 1024, "n": 4097, "lda": 1024, "incx": 1}
    (hazard,) = find_hazards(
        Gemm.from_arguments("s", DEFAULT_ARGUMENTS | sizes | {"incy": incy}), 130100, "sgemv"
    )
    assert (hazard.violation.quantity, hazard.violation.value) == ("span", 2**32 + 1)
    assert (
        find_hazards(
            Gemm.from_arguments("s", DEFAULT_ARGUMENTS | sizes | {"incy": 1}), 130100, "sgemv"
        )
        == []
    )


def test_span_includes_batch_strides():
    sizes = dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldc"), 8) | {"batchcount": 3}
    call = Gemm.from_arguments(
        "s", DEFAULT_ARGUMENTS | sizes | {"stridea": 0, "strideb": 2**31, "stridec": 64}
    )
    (hazard,) = find_hazards(call, 130100, "sgemmStridedBatched")
    assert (hazard.violation.quantity, hazard.violation.operand.name) == ("span", "B")


def test_version_numbers():
    assert [format_version(n) for n in (10201, 11402, 111103, 130100)] == [
        "10.2.1",
        "11.4.2",
        "11.11.3",
        "13.1.0",
    ]
