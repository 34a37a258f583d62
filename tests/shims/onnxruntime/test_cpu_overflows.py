"""Known bugs of the CPU provider, at full size. Inputs of zeros take no memory."""

import os

import numpy as np
import onnxruntime
import pytest

import bigsafe
from tests.support.onnx_models import build_model, create_session

MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
ROWS = 2**21 + 4096
NORM_WEIGHTS = {"one": np.float32([1]), "half": np.float32([0.5])}
# The body, its weights, the input's shape, and each row of the expected result.
KNOWN_BUGS = {
    "LayerNormalization": ("y = LayerNormalization(x, one, half)", NORM_WEIGHTS, (2**31, 1), [0.5]),
    "Hardmax": ("y = Hardmax(x)", {}, (ROWS, 1024), np.eye(1024)[0]),
    "Resize": (
        'y = Resize<mode = "linear">(x, "", scales)',
        {"scales": np.float32([1, 1, 2, 2])},
        (ROWS, 1, 16, 16),
        np.zeros((1, 32, 32)),
    ),
}


def create_case(op):
    body, weights, shape, expected_row = KNOWN_BUGS[op]
    model = create_session(
        build_model(f"(float{['N', *shape[1:]]} x) => (y) {{ {body} }}".replace("'", ""), **weights)
    )
    return model, {"x": np.zeros(shape, np.float32)}, np.float32(expected_row)


@pytest.mark.parametrize("op", KNOWN_BUGS)
def test_strict_mode_refuses(op):
    model, feeds, _ = create_case(op)
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError, match=op):
        model.run(None, feeds)


@pytest.mark.skipif(MEMORY_BYTES < 32 * 2**30, reason="needs 32 GiB of memory")
@pytest.mark.parametrize("op", KNOWN_BUGS)
def test_repair(op, events):
    model, feeds, expected_row = create_case(op)
    (y,) = model.run(None, feeds)
    assert all((chunk == expected_row).all() for chunk in np.array_split(y, 64))
    assert [event.action for event in events] == ["chunked"]


@pytest.mark.skipif(
    not onnxruntime.__version__.startswith("1.23."), reason="needs onnxruntime 1.23"
)
def test_gather_on_an_affected_release(events):
    x, indices = np.zeros((2_101_346, 1024), np.uint8), np.arange(1024)[::-1]
    x[-5000:] = indices % 251
    model = create_session(
        build_model("(uint8[N,1024] x) => (y) { y = Gather<axis = 1>(x, i) }", i=indices)
    )
    with bigsafe.override(mode="off"):
        assert (model.run(None, {"x": x})[0][-1] != x[-1, ::-1]).any()
    (y,) = model.run(None, {"x": x})
    assert np.array_equal(y[-10_000:], x[-10_000:, ::-1])
    assert not y[:-5000].any()
    assert [event.action for event in events] == ["chunked"]
