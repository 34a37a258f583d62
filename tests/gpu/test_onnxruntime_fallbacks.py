"""Decompositions and array fallbacks equal the CUDA provider's own kernels, at a lowered limit."""

import numpy as np
import onnx
import pytest

import bigsafe
from tests.support import onnx_cuda, onnx_models

pytestmark = onnx_cuda.needs_cuda_provider
RANDOM = np.random.default_rng(0)


def draw_normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def assert_repair_matches(proto, feeds, limit, events, tolerance=1e-4):
    model = onnx_cuda.create_cuda_session(proto)
    expected = model.run(None, feeds)
    with bigsafe.override(limit=limit):
        actual = model.run(None, feeds)
    assert events
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_output, expected_output, tolerance, tolerance, strict=True
        )


MASKS = {
    "length": [40],
    "length of zero": [0],
    "end and start": [40, 7],
    "padding": [[1] * 40 + [0] * 24],
    "values other than 0 and 1": [[2, -1, 1, 0] * 16],
}


@pytest.mark.parametrize("filter_value", [float(np.finfo(np.float32).min), -10_000.0, -3.0])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [8, 64])  # The head size selects the kernel.
def test_masked_attention(filter_value, mask, dtype, width, events):
    is_empty = mask == "length of zero"
    if is_empty and (dtype, width) == (np.float16, 64):
        pytest.skip("the fused kernel gives zeros there, and the unfused one attends to every key")
    feeds = {"x": draw_normal(1, 64, width, dtype=dtype), "mask": np.int32(MASKS[mask])}
    kind, mask_shape = "float16" if dtype == np.float16 else "float", list(feeds["mask"].shape)
    proto = onnx_models.build_model(
        f"""({kind}[1,S,{width}] x, int32{mask_shape} mask) => (y) {{
            y = com.microsoft.Attention<num_heads = 2>(x, w, b, mask) }}""",
        w=draw_normal(width, 3 * width, dtype=dtype) / dtype(width**0.5),
        b=draw_normal(3 * width, dtype=dtype),
    )
    attribute = onnx.helper.make_attribute("mask_filter_value", filter_value)
    proto.graph.node[0].attribute.append(attribute)
    # Adding -10,000 to every score of a row rounds the scores to multiples of 2^-10.
    tolerance = 1e-2 if dtype == np.float16 or is_empty else 1e-4
    assert_repair_matches(proto, feeds, 4096, events, tolerance)


@pytest.mark.parametrize("mask", [[1] * 30 + [0] * 10, [1, 1, 0, 1] * 10, [1, 2] * 20, [1] * 40])
def test_embedding_mask_index(mask, events):
    proto = onnx_models.build_model(
        """(int32[1,S] ids, int32[1,S] mask) => (y, count) {
            y, count = com.microsoft.EmbedLayerNormalization(
                ids, "", words, positions, "", gamma, gamma, mask) }""",
        words=draw_normal(9, 8),
        positions=draw_normal(40, 8),
        gamma=draw_normal(8),
    )
    feeds = {"ids": RANDOM.integers(9, size=(1, 40), dtype=np.int32), "mask": np.int32([mask])}
    assert_repair_matches(proto, feeds, 100, events)


@pytest.mark.parametrize("row_count", [1, 5, 40])
def test_gather_elements(row_count, events):
    proto = onnx_models.build_model("""(float[N,8] x, int64[M,3] indices) => (y) {
        doubled = Add(x, x)  y = GatherElements<axis = 1>(doubled, indices) }""")
    feeds = {"x": draw_normal(40, 8), "indices": RANDOM.integers(-8, 8, (row_count, 3))}
    assert_repair_matches(proto, feeds, 100, events)


def test_dynamic_quantization(events):
    text = "(float[N] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }"
    assert_repair_matches(onnx_models.build_model(text), {"x": draw_normal(500)}, 100, events)
