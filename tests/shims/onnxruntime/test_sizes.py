"""The shapes inferred before a run equal those that the run produces."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigsafe
from bigsafe_shims.onnxruntime.loading import protobuf_reader
from bigsafe_shims.onnxruntime.run_methods import get_guard
from bigsafe_shims.onnxruntime.shape_inference.resolved_shapes import ResolvedShapes
from tests.support import onnx_models
from tests.support.onnx_models import build_model, create_session

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "three": 3,
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "sizes": [8, 400],
    "minus_one": [-1],
    "before_start": [-100],
    "end": [2**63 - 1],
    "ones": [1, 1, 1],
    "kernel": np.ones((2, 4, 3), np.float32),
    "scales": np.float32([1, 1, 1.5]),
    "third": np.float32(1 / 3),
}
SHAPE = "s = Shape(x)  b = Gather(s, zero)  n = Gather(s, minus_one)"
# Each is the body of a graph from x, which is [B, 4, N], to y.
BODIES = [
    "y = Conv<strides = [3], pads = [2, 1]>(x, kernel)",
    'y = Conv<strides = [2], auto_pad = "SAME_UPPER">(x, kernel)',
    "y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(x)",
    'y = Resize(x, "", scales)',
    "y = Slice(x, i0, i2, i0)",
    "y = Slice(x, i1, end, i2, i2)",
    "y = Slice(x, minus_one, before_start, i2, minus_one)",
    "y, z = Split<axis = 2, num_outputs = 2>(x)",
    "t = Transpose(x)  u = ReduceMax(t, i2)  v = ReduceMin(x, i2)  y = Add(u, v)",
    "t = Slice(x, i0, i1, i0)  y = Mul(t, x)",
    "y = Flatten<axis = 2>(x)",
    f"{SHAPE}  y = Tile(x, s)",
    f"{SHAPE}  m = Sub(n, i1)  t = Concat<axis = 0>(m, i1)  y, z = Split<axis = 2>(x, t)",
    'y = Resize<axes = [1, 2], keep_aspect_ratio_policy = "not_larger">(x, "", "", sizes)',
    f"{SHAPE}  h = Div(n, three)  y = Slice(x, h, n, i2)",
    f"{SHAPE}  r = Mod(b, three)  y = Range(r, b, one)",
    f"{SHAPE}  f = Cast<to = 1>(s)  g = Mul(f, third)  c = Ceil(g)  t = Cast<to = 7>(c)"
    "  y = ConstantOfShape(t)",
    f"{SHAPE}  t = Concat<axis = 0>(minus_one, i1, n)  e = Equal(t, minus_one)"
    "  w = Where(e, ones, t)  r = ReduceSum(x, i2)  y = Expand(r, w)",
    f"{SHAPE}  m = Sub(i0, i1)  t = Concat<axis = 0>(n, m)  y = Reshape(x, t)",
    f"{SHAPE}  p = Concat<axis = 0>(s, s)  y = Pad(x, p)",
    f"{SHAPE}  is_large = Greater(b, three)  y = If(is_large) <"
    " then_branch = t () => (float[] p) { p = Concat<axis = 0>(x, x) },"
    " else_branch = e () => (float[] q) { q = Relu(x) }>",
]


def predict_shape_and_max_size(model, feeds):
    loaded_model = get_guard(model).model
    buffers = loaded_model.to_buffers(feeds)
    symbolic = loaded_model.infer_shapes(buffers)
    shape = ResolvedShapes(symbolic, buffers).get_shape(symbolic.outputs["y"])
    return shape, symbolic.compute_max_element_count(buffers)


@pytest.mark.parametrize("body", BODIES)
@settings(max_examples=10)
@given(batch=st.integers(1, 7), length=st.integers(4, 20))
def test_formulas_agree_with_the_runtime(body, batch, length):
    if "Add(u, v)" in body:
        batch = 1
    constants = {name: value for name, value in CONSTANTS.items() if name in body}
    model = create_session(build_model(f"(float[B,4,N] x) => (y) {{ {body} }}", **constants))
    feeds = {"x": np.ones((batch, 4, length), np.float32)}
    (y,) = model.run(None, feeds)
    shape, max_element_count = predict_shape_and_max_size(model, feeds)
    assert shape == y.shape
    assert max_element_count >= y.size


def test_size_that_is_fed_as_a_value():
    model = create_session(
        build_model("(int64[2] size) => (float[A,B] y) { y = ConstantOfShape(size) }")
    )
    assert model.run(None, {"size": np.array([2, 3])})[0].shape == (2, 3)
    with (
        bigsafe.override(mode="strict"),
        pytest.raises(bigsafe.IndexOverflowError, match="1,099,511,627,776"),
    ):
        model.run(None, {"size": np.array([2**20, 2**20])})
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([2**20, 2**20]))
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        model.run_with_ort_values(None, {"size": value})


def test_fed_initializer_replaces_the_stored_one():
    text = "(int64[2] size) => (float[A,B] y) { y = ConstantOfShape(size) }"
    model = create_session(build_model(text, size=[2, 3]))
    assert model.run(None, {})[0].shape == (2, 3)
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        model.run(None, {"size": np.array([2**20, 2**20])})


def test_stale_value_info_is_ignored():
    text = "(float[N,1] x) => (float y) <float[1,1] square> {"
    text += " t = Transpose(x)  square = Mul(x, t)  y = ReduceSum<keepdims = 0>(square) }"
    with (
        bigsafe.override(mode="strict", limit=99),
        pytest.raises(bigsafe.IndexOverflowError, match="'square'"),
    ):
        create_session(build_model(text)).run(None, {"x": np.ones((10, 1), np.float32)})


def test_input_of_any_rank_and_unsorted_nodes(events):
    model = create_session(build_model("(float[] x) => (float[] y) { y = Neg(t)  t = Abs(x) }"))
    with bigsafe.override(limit=10):
        for shape in ((30,), (6, 5)):
            assert model.run(None, {"x": np.ones(shape, np.float32)})[0].sum() == -30
    assert [event.action for event in events] == ["chunked"] * 2


def test_names_are_escaped_and_never_executed():
    model = build_model("(float[N] x) => (float[N] y) { y = Softmax(x) }")
    name = "x']; raise SystemExit({0}) \x1b[2J\n"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "exit(1)"
    with (
        bigsafe.override(mode="strict", limit=4),
        pytest.raises(bigsafe.IndexOverflowError) as exc_info,
    ):
        create_session(model).run(None, {name: np.ones(5, np.float32)})
    assert repr(name) in str(exc_info.value)
    assert "\x1b" not in str(exc_info.value)


def test_file_with_external_data_and_a_non_ascii_path(tmp_path, events):
    path = tmp_path / "modèle 1" / "Model.ONNX"
    path.parent.mkdir()
    onnx.save(
        onnx_models.build_attention(),
        path,
        "protobuf",
        save_as_external_data=True,
        size_threshold=100,
    )
    model = onnxruntime.InferenceSession(path, providers=onnx_models.CPU)
    path.unlink()
    with bigsafe.override(limit=16 * 128 * 128):
        model.run(None, {"x": np.ones((2, 128, 128), np.float32)})
    assert [event.action for event in events] == ["chunked"]


def test_initializer_data_is_not_loaded():
    original = onnx_models.build_attention()
    stripped = protobuf_reader.load_without_initializer_data(original.SerializeToString())
    assert stripped.ByteSize() < 2000
    assert stripped.graph.node == original.graph.node
    assert [w.dims for w in stripped.graph.initializer] == [
        w.dims for w in original.graph.initializer
    ]


def test_fed_axes_leave_a_size_unknown_rather_than_wrong():
    model = create_session(
        build_model("(float[1,1,N] x, int64[1] axes) => (y) { y = Squeeze(x, axes) }")
    )
    feeds = {"x": np.ones((1, 1, 5), np.float32), "axes": np.array([0])}
    assert predict_shape_and_max_size(model, feeds)[0] is None


def test_oversized_run_is_refused_even_if_its_shapes_cannot_be_resolved():
    text = """(float[N] x, float[1] a, float[1] b) => (y, z) {
        y = Relu(x)  r = Mod<fmod = 1>(a, b)  c = Cast<to = 9>(r)
        z = If(c) <then_branch = t () => (float[] p) { p = Abs(a) },
                   else_branch = e () => (float[] q) { q = Neg(a) }> }"""
    feeds = {"x": np.ones(9, np.float32), "a": np.float32([1]), "b": np.float32([0])}
    with bigsafe.override(limit=4), pytest.raises(bigsafe.IndexOverflowError, match=r"onnx\.run"):
        create_session(build_model(text)).run(None, feeds)
