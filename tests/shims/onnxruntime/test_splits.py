"""Which runs are split, and that a split never changes the outputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigsafe
from bigsafe_shims.onnxruntime.repairs import batch_split
from tests.support import onnx_models
from tests.support.onnx_models import build_model, create_random_array, create_session

WEIGHTS = {
    "w": np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4),
    "row": np.linspace(1, 2, 6, dtype=np.float32),
    "kernel": np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 4, 3),
    "cache": np.linspace(-1, 1, 18, dtype=np.float32).reshape(6, 3),
    "point": np.float32([[[[2]]]]),
    "zero": 0,
    "one": 1,
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "all": [-1],
    "rows": [-1, 6],
    "wide": [-1, 24],
    "same": [-1, 4, 6],
    "pairs": [-1, 2, 4, 6],
    "fold": [24, -1],
    "pads": [0, 1, 2, 0, 1, 0],
    "unit_pads": [1] * 6,
    "scales": np.float32([1, 1, 2]),
    "indices": [[3, 0], [1, 1]],
}
# Each is the body of a graph from x, which is [B, 4, 6], to y.
INDEPENDENT = [
    "y = Softmax(x)",
    "y = Softmax<axis = 1>(x)",
    "y = LayerNormalization(x, row)",
    "y = MatMul(x, w)",
    "y = MatMul(x, row)",
    "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)",
    "t = Reshape(x, rows)  y = Gemm(t, w)",
    'y = Einsum<equation = "bij,bkj->kbi">(x, x)',
    "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, x)",
    "y = Conv(x, kernel)",
    "y = MaxPool<kernel_shape = [2]>(x)",
    'y = Pad<mode = "reflect">(x, pads)',
    'y = Resize<mode = "linear">(x, "", scales)',
    "y = ReduceMean<keepdims = 0>(x, i1)",
    "y = Gather<axis = 1>(x, indices)",
    "y = Slice(x, i1, all, i2)",
    "y = Concat<axis = 2>(x, x)",
    "y = CumSum(x, one)",
    "y, at = TopK(x, i2)",
    "y = Transpose<perm = [2, 1, 0]>(x)",
    "t = Transpose<perm = [1, 0, 2]>(x)  u = Reshape(t, rows)  y = Softmax(u)",
    "t = Reshape(x, all)  u = Relu(t)  y = Reshape(u, wide)",
    "t = Unsqueeze(x, i0)  u = Erf(t)  y = Squeeze(u, i0)",
    "s = Shape(x)  t = Expand(row, s)  y = Concat<axis = 1>(t, x)",
    "s = Shape(x)  t = ConstantOfShape<value = float[1] {2}>(s)  y = Mul(t, x)",
    "s = Shape<start = 2>(x)  n = Cast<to = 1>(s)  y = Div(x, n)",
    "t = ArgMin<axis = 1, keepdims = 0>(x)"
    '  y = NegativeLogLikelihoodLoss<reduction = "none">(x, t)',
    "t = ArgMin<axis = 1, keepdims = 0>(x)"
    '  y, p = SoftmaxCrossEntropyLoss<reduction = "none">(x, t)',
    "t = ArgMin<axis = 2, keepdims = 0>(x)  y = RotaryEmbedding<num_heads = 1>(x, cache, cache, t)",
    "t = Slice(x, i1, i2, i1)  y = TensorScatter(x, t)",
    "t = Unsqueeze(x, i1)  u = Concat<axis = 1>(t, t)  y = DeformConv(t, point, u)",
    "t = com.microsoft.BiasGelu(x, row)  y = com.microsoft.SkipLayerNormalization(t, x, row)",
]
# `m` depends on every row, so no split along any axis is correct.
MIXING = [
    "m = Softmax<axis = 0>(x)",
    "t = ReduceMean(x, i0)  m = Sub(x, t)",
    "m = CumSum(x, zero)",
    "t = Pad(x, unit_pads)  m = Slice(t, i1, all, i2)",
    "s = Shape<end = 1>(x)  n = Cast<to = 1>(s)  m = Div(x, n)",
    "s = Size(x)  n = Cast<to = 1>(s)  m = Div(x, n)",
    "t = Reshape(x, fold)  u = Softmax<axis = 0>(t)  m = Reshape(u, same)",
    "t = Reshape(x, fold)  u = Softmax<axis = 1>(t)  m = Reshape(u, same)",
    "t = Reshape(x, pairs)  u = Softmax<axis = 1>(t)  m = Reshape(u, same)",
    "t = Reshape(x, wide)  u = Gemm<transB = 1>(t, t)  v = MatMul(u, t)  m = Reshape(v, same)",
    "t = Gather(x, i0)  m = Add(x, t)",
    "t = Slice(x, i0, i1, i0)  m = Add(x, t)",
    "m = Concat<axis = 0>(x, x)",
    "q, s, z = DynamicQuantizeLinear(x)  m = DequantizeLinear(q, s, z)",
    "p, at = MaxPool<kernel_shape = [1]>(x)  m = Cast<to = 1>(at)",
    "s = Shape(x)  b = Gather(s, zero)  r = Range(zero, b, one)  f = Cast<to = 1>(r)"
    "  t = Transpose(x)  u = Add(t, f)  m = Transpose(u)",
    "s = Shape(x)  b = Gather(s, zero)  r = Range(zero, b, one)  f = Cast<to = 1>(r)"
    "  t = ReduceSum(f)  m = Add(x, t)",
    "r = RandomNormal<shape = [6]>()  m = Add(x, r)",
]


def create_body_session(body, batch="B", opset=18):
    weights = {name: value for name, value in WEIGHTS.items() if name in body}
    model = build_model(f"(float[{batch},4,6] x) => (float[] y) {{ {body} }}", opset, **weights)
    return create_session(model)


def run_in_chunks(model, feeds, limit):
    """Return the outputs, and the shape of the first feed in each chunk."""
    shapes, run_chunk = [], batch_split.run_chunk

    def record_chunk(session, inputs, *arguments):
        shapes.append(inputs[next(iter(feeds))].shape)
        run_chunk(session, inputs, *arguments)

    with pytest.MonkeyPatch.context() as patch, bigsafe.override(limit=limit):
        patch.setattr(batch_split, "run_chunk", record_chunk)
        return model.run(None, feeds), shapes


@pytest.mark.parametrize("body", INDEPENDENT)
@settings(max_examples=8)
@given(batch=st.integers(9, 40), limit=st.integers(48, 200))
def test_independent_rows_are_split(body, batch, limit):
    model, feeds = create_body_session(body, opset=24), {"x": create_random_array(batch, 4, 6)}
    (expected,) = model.run(None, feeds)
    (actual,), chunk_shapes = run_in_chunks(model, feeds, limit)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
    assert len(chunk_shapes) > 1
    with bigsafe.override(mode="strict", limit=limit):
        for shape in set(chunk_shapes):
            model.run(None, {"x": create_random_array(*shape)})


@pytest.mark.parametrize("body", MIXING)
@pytest.mark.parametrize("batch", [24, 64])
def test_rows_that_mix_are_never_split(body, batch):
    model = create_body_session(body + " y = LayerNormalization<axis = 1>(m, row)")
    feeds = {"x": create_random_array(batch, 4, 6)}
    if "MaxPool" in body:  # Its indices are flat offsets into the unsplit tensor.
        with pytest.raises(bigsafe.IndexOverflowError):
            run_in_chunks(model, feeds, 400)
        return
    (actual,), chunk_shapes = run_in_chunks(model, feeds, 400)
    assert chunk_shapes == []
    if "Random" not in body:
        np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-4, strict=True)


def test_mean_loss_is_refused():
    model = create_body_session(
        "t = ArgMin<axis = 1, keepdims = 0>(x)  y = NegativeLogLikelihoodLoss(x, t)"
    )
    with bigsafe.override(limit=100), pytest.raises(bigsafe.IndexOverflowError, match="no repair"):
        model.run(None, {"x": create_random_array(24, 4, 6)})


def test_another_axis_is_split_when_the_batch_axis_is_reduced():
    model = create_session(
        build_model("(float[B,N] x) => (float[B,N] y) { y = Softmax<axis = 0>(x) }")
    )
    feeds = {"x": create_random_array(8, 50)}
    (actual,), chunk_shapes = run_in_chunks(model, feeds, 100)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], rtol=1e-5)
    assert {shape[0] for shape in chunk_shapes} == {8}


def test_opset_11_softmax_spans_all_trailing_axes():
    model = build_model(
        "(float[1,A,B] x) => (float[1,A,B] y) { y = Softmax<axis = 1>(x) }", opset=11
    )
    with bigsafe.override(limit=50):
        (actual,) = create_session(model).run(None, {"x": create_random_array(1, 9, 9)})
    assert actual.sum() == pytest.approx(1)


@pytest.mark.parametrize("b_shape", [(30, 6), (1, 6)])
def test_equal_axis_names_do_not_imply_equal_sizes(b_shape):
    model = create_session(
        build_model("(float[B,6] b, float[B,6] a) => (float[B,6] y) { y = Sub(b, a) }")
    )
    a, b = create_random_array(30, 6), create_random_array(*b_shape) + 1
    (actual,), chunk_shapes = run_in_chunks(model, {"a": a, "b": b}, 50)
    np.testing.assert_array_equal(actual, b - a)
    assert len(chunk_shapes) == 4


@pytest.mark.parametrize("clip", [False, True])
def test_attention_is_split_by_its_intermediate_scores(clip):
    model = create_session(onnx_models.build_attention(clip=clip))
    feeds = {"x": create_random_array(5, 128, 128)}
    (actual,), chunk_shapes = run_in_chunks(model, feeds, 2 * 16 * 128 * 128)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-5)
    assert [shape[0] for shape in chunk_shapes] == [2, 2, 1]


def test_chunked_attention_is_split_through_its_reshapes():
    model = create_session(onnx_models.build_windowed_attention())
    feeds = {"x": create_random_array(3, 300, 128)}
    (actual,), chunk_shapes = run_in_chunks(model, feeds, 3 * 16 * 128 * 128)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-5)
    assert [shape[0] for shape in chunk_shapes] == [1, 1, 1]


@pytest.mark.parametrize(("length", "max_batch_size"), [(256, 2730), (2048, 431), (20480, 44)])
def test_error_names_the_largest_safe_batch_size(length, max_batch_size):
    x = np.broadcast_to(np.float32(0), (max_batch_size + 7, length, 128))
    with (
        bigsafe.override(mode="strict"),
        pytest.raises(
            bigsafe.IndexOverflowError, match=f"fits is {max_batch_size} on axis 0 of 'x'"
        ),
    ):
        create_session(onnx_models.build_windowed_attention()).run(None, {"x": x})
