"""Predicted shapes follow ONNX Runtime's kernels where those differ from the specification."""

import numpy as np
import pytest
from onnx import helper

import bigsafe
from bigsafe_shims.onnxruntime.errors import ShapeMismatchError
from bigsafe_shims.onnxruntime.execution.buffers import Buffer
from bigsafe_shims.onnxruntime.execution.chunks import run_checked
from bigsafe_shims.onnxruntime.run_methods import get_guard
from bigsafe_shims.onnxruntime.shape_inference.resolved_shapes import ResolvedShapes
from fuzz.onnx_builder import IS_BEFORE_1_32
from tests.support.onnx_models import (
    assert_repair_matches,
    build_dynamic_model,
    build_model,
    create_random_array,
    create_session,
)

NEEDS_1_32 = pytest.mark.skipif(IS_BEFORE_1_32, reason="older releases reject these shapes")
POOL = "kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1"
CONSTANTS = {
    "pointwise_weight": create_random_array(2, 3, 1),
    "before_start": [-99],
    "last": [2],
    "reverse": [-1],
    "int32_max": [2**31 - 1],
    "scales": np.float32([1, 1, 0.7]),
    "nine": [9],
    "no_axes": np.int64([]),
}
# The body of a graph, the length of the last axis of x [64, 2, length], and the shape of y.
REPAIRED_CASES = [
    (f"y = MaxPool<{POOL}>(x)", 47, (64, 2, 24)),
    (f"y = AveragePool<{POOL}>(x)", 47, (64, 2, 24)),
    (f"y = LpPool<{POOL}>(x)", 47, (64, 2, 24)),
    (
        'y = MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x)',
        47,
        (64, 2, 45),
    ),
    ("y = AveragePool<kernel_shape = [48], strides = [3]>(x)", 47, (64, 2, 1)),
    ("y = MaxPool<kernel_shape = [48]>(x)", 47, (64, 2, 0)),
    (
        'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2]>(x, pointwise_weight)',
        47,
        (64, 3, 93),
    ),
    ("y = Slice(x, before_start, before_start, last, reverse)", 47, (64, 2, 1)),
    ("y = Slice(x, reverse, int32_max, last, reverse)", 47, (64, 2, 47)),
    ('y = Resize(x, "", scales)', 90, (64, 2, 63)),
    (
        'y = Resize<axes = [-1], keep_aspect_ratio_policy = "not_larger">(x, "", "", nine)',
        47,
        (64, 2, 47),
    ),
    ("r = Relu(x)  m = ReduceMax(r, last)  y = Squeeze(m, no_axes)", 47, (64, 2)),
]


def predict_shapes(model, feeds):
    loaded_model = get_guard(model).model
    buffers = loaded_model.to_buffers(feeds)
    resolved = ResolvedShapes(loaded_model.infer_shapes(buffers), buffers)
    return [resolved.get_shape(tensor) for tensor in resolved.symbolic.outputs.values()]


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(("body", "length", "expected_shape"), REPAIRED_CASES)
def test_repair_has_the_kernels_shape(body, length, expected_shape, is_static):
    feeds = {"x": create_random_array(64, 2, length)}
    constants = {name: value for name, value in CONSTANTS.items() if name in body}
    shape = f"64,2,{length}" if is_static else "B,C,N"
    model = create_session(
        build_model(f"(float[{shape}] x) => (float[] y) {{ {body} }}", 19, **constants)
    )
    (y,) = assert_repair_matches(model, feeds, limit=4096)
    assert y.shape == expected_shape


ATTENTION = "Attention<q_num_heads = 2, kv_num_heads = 1>(q, k, v)"
MULTI_HEAD = "com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v)"


@pytest.mark.parametrize(
    ("body", "input_shapes"),
    [
        ("y = Add(a, b)", {"a": (3, 1), "b": (1, 0)}),
        ("s = Shape(b)  y = Expand(a, s)", {"a": (3, 1), "b": (1, 0)}),
        pytest.param("y = MatMul(a, b)", {"a": (1, 2, 3), "b": (0, 3, 4)}, marks=NEEDS_1_32),
        ("y = PRelu(a, b)", {"a": (1,), "b": (3, 4)}),
        ("y = Squeeze(a)", {"a": (1, 4, 1)}),
        ("s = Shape(b)  y = Reshape(a, s)", {"a": (5, 4, 0), "b": (0, 2, 0)}),
        pytest.param(
            "s = Shape(b)  m = Constant<value_ints = [-1]>()  t = Concat<axis = 0>(s, m)"
            "  y = Reshape<allowzero = 1>(a, t)",
            {"a": (2, 0, 5), "b": (0,)},
            marks=NEEDS_1_32,
        ),
        ('y = Einsum<equation = "ij,ij->ji">(a, b)', {"a": (1, 4), "b": (3, 4)}),
        ('y = Einsum<equation = "j,i">(a, b)', {"a": (3,), "b": (4,)}),
        ("y = com.microsoft.FusedMatMul<transBatchA = 1>(a, b)", {"a": (2, 7, 5), "b": (7, 5, 3)}),
        (f"y, y1, y2, y3 = {ATTENTION}", {"q": (2, 5, 8), "k": (2, 3, 4), "v": (2, 3, 6)}),
        (f"y, y1, y2 = {MULTI_HEAD}", {"q": (2, 5, 8), "k": (2, 3, 8), "v": (2, 3, 6)}),
        (
            "y = com.microsoft.Attention<num_heads = 2>(x, w, b)",
            {"x": (2, 5, 3), "w": (3, 24), "b": (24,)},
        ),
    ],
)
def test_predicted_shapes_equal_the_runtimes(body, input_shapes):
    feeds = {name: create_random_array(*shape) for name, shape in input_shapes.items()}
    model = create_session(build_dynamic_model(body, feeds, opset=23))
    assert predict_shapes(model, feeds) == [y.shape for y in model.run(None, feeds)]


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        # The lengths of the halves are rounded up, which is written as a negated division.
        ("h, rest = Split<num_outputs = 2>(x)  t = Transpose(h)  y = MatMul(h, t)", (200, 2)),
        # Only with the batch axis squeezed out are the operands broadcast to a square.
        ("v = Squeeze(x)  t = Transpose(x)  y = Add(v, t)", (1, 100)),
    ],
)
def test_oversized_result_of_small_feeds_is_detected(body, shape):
    feeds = {"x": create_random_array(*shape)}
    with bigsafe.override(mode="strict", limit=4096), pytest.raises(bigsafe.IndexOverflowError):
        create_session(build_dynamic_model(body, feeds)).run(None, feeds)


@pytest.mark.parametrize("declared_shape", [None, ["N", 3]])
def test_result_that_does_not_fit_its_buffer_raises(declared_shape):
    proto = build_model("(float[N,M] x) => (y) { y = Relu(x) }")
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, declared_shape))
    inputs = {"x": Buffer.from_value(create_random_array(2, 3))}
    outputs = {"y": Buffer.from_value(create_random_array(2, 4))}
    with pytest.raises(ShapeMismatchError, match=r"'logits' with shape \(2, 3\).* shape \(2, 4\)"):
        run_checked(create_session(proto), inputs, outputs, None, {"y": "logits"})


def test_stale_declared_output_shape_does_not_break_a_split():
    model = create_session(build_model("(float[B,8] x) => (float[1,8] y) { y = Relu(x) }"))
    assert_repair_matches(model, {"x": create_random_array(30, 8)}, limit=100)
