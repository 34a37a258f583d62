"""Control flow, functions, sizes that depend on data, and models that cannot be read."""

import logging

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import bigsafe
from tests.support.onnx_models import build_model, create_random_array, create_session

# The output is a scalar for any length of the range.
RANGE = """(float[N] x) => (float y) {
    total = ReduceSum<keepdims = 0>(x)  r = Range(zero, total, one)  column = Unsqueeze(r, last)
    square = Mul(column, r)  y = ReduceMax<keepdims = 0>(square) }"""
CONSTANTS = {"zero": np.float32(0), "one": np.float32(1), "last": [-1]}


def assert_repaired(model, feeds, limit, events):
    with bigsafe.override(limit=limit):
        actual = model.run(None, feeds)
    assert events
    assert {event.action for event in events} <= {"chunked", "rerouted"}
    np.testing.assert_allclose(actual[0], model.run(None, feeds)[0], atol=1e-5, strict=True)


def test_inner_size_that_depends_on_data_is_read_back(events, caplog):
    model = create_session(build_model(RANGE, **CONSTANTS))
    with bigsafe.override(mode="strict", limit=100):
        assert model.run(None, {"x": np.float32([4, 6])}) == [81]
        assert (events, caplog.records) == ([], [])
        with pytest.raises(bigsafe.IndexOverflowError, match="121"):
            model.run(None, {"x": np.float32([5, 6])})
    events.clear()
    assert_repaired(model, {"x": np.float32([20, 6])}, 100, events)


def test_size_that_depends_on_data_is_checked_in_a_repaired_run_too(events):
    text = RANGE.replace("(x)  r =", "(wide)  r =").replace("total = ", "wide = Abs(x)  total = ")
    model, x = create_session(build_model(text, **CONSTANTS)), np.zeros(300, np.float32)
    for total, repair_count in ((9, 1), (30, 2)):
        x[-1] = total
        events.clear()
        assert_repaired(model, {"x": x}, 100, events)
        assert len(events) == repair_count


def test_sizes_from_random_values_are_refused_after_the_run():
    text = RANGE.replace(
        "total = ReduceSum<keepdims = 0>(x)",
        "n = RandomUniformLike(x)  z = Add(x, n)  total = ReduceSum<keepdims = 0>(z)",
    )
    with bigsafe.override(limit=100), pytest.raises(bigsafe.IndexOverflowError, match="no repair"):
        create_session(build_model(text, **CONSTANTS)).run(None, {"x": np.float32([20])})


def test_later_runs_match_unguarded_runs():
    text = """(float[N] x, float[1] threshold) => (indices, copy) {
        high = Greater(x, threshold)  indices = NonZero(high)  copy = Identity(x) }"""
    model, x = create_session(build_model(text, threshold=np.float32([0]))), np.float32([3, -1, 1])
    model.run(None, {"x": x})
    variants = x, x.tolist(), onnxruntime.OrtValue.ortvalue_from_numpy(x), x.repeat(2)[::2]
    for feeds in [
        *({"x": variant} for variant in variants),
        {"x": x, "threshold": np.float32([2])},
    ]:
        for names in (None, [], ["copy"], ["copy", "indices"]):
            with bigsafe.override(mode="off"):
                expected = model.run(names, feeds)
            np.testing.assert_equal(model.run(output_names=names, input_feed=feeds), expected)


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, {}),
        (None, {"x": np.ones(2)}),
        (["z"], {"x": create_random_array(2)}),
        (None, {"x": create_random_array(2, 2)}),
    ],
)
def test_later_runs_keep_the_runtimes_errors(names, feeds):
    model, errors = create_session(build_model(RANGE, **CONSTANTS)), []
    model.run(None, {"x": np.float32([4])})
    for mode in ("off", "repair"):
        with bigsafe.override(mode=mode), pytest.raises(Exception) as exc_info:  # noqa: PT011
            model.run(names, feeds)
        errors.append((exc_info.type, str(exc_info.value)))
    assert errors[0] == errors[1]


def test_later_run_in_report_mode_executes_once(events):
    text = RANGE.replace(
        "(float y) {", "(float y, noise) { noise = RandomUniformLike<seed = 1.0>(x)"
    )
    outputs = []
    for mode in ("off", "report"):
        with bigsafe.override(mode=mode, limit=100):
            model = create_session(build_model(text, **CONSTANTS))
            outputs.append([model.run(None, {"x": np.float32([n])}) for n in (3, 20, 4)])
    np.testing.assert_equal(*outputs)
    assert [event.action for event in events] == ["reported"]


def test_readback_run_keeps_the_runtimes_errors_and_bound_outputs():
    model = create_session(
        build_model(
            "(float[N] x, int64[M] indices) => (y) { g = Gather(x, indices)  y = NonZero(g) }"
        )
    )
    binding = model.io_binding()
    binding.bind_cpu_input("x", np.float32([0, 3]))
    binding.bind_cpu_input("indices", np.array([1, 0, 1]))
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    assert [output.tolist() for output in binding.copy_outputs_to_cpu()] == [[[0, 2]]]
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        model.run(None, {"x": np.float32([0, 3]), "indices": np.array([5])})


BRANCHES = """(float[N] x) => (y) {{ {condition}
    y = If<
        then_branch = then_graph () => (a) {{
            c = Unsqueeze(x, last)  m = Mul(c, x)  a = ReduceMax(m, last) }},
        else_branch = else_graph () => (b) {{ b = Unsqueeze(x, last) }}
    >(cond) }}"""


def test_branch_with_a_shape_dependent_condition(events):
    text = BRANCHES.format(condition="n = Size(x)  cond = Less(n, forty)")
    model = create_session(build_model(text, last=[-1], forty=40))
    with bigsafe.override(mode="strict", limit=100):
        assert model.run(None, {"x": create_random_array(50)})[0].shape == (50, 1)
    assert_repaired(model, {"x": create_random_array(30)}, 100, events)


def test_data_dependent_branch_is_checked_as_if_taken():
    text = BRANCHES.format(condition="s = ReduceSum<keepdims = 0>(x)  cond = Less(zero, s)")
    model = create_session(build_model(text, last=[-1], zero=np.float32(0)))
    with bigsafe.override(limit=100):
        assert model.run(None, {"x": np.ones(9, np.float32)})[0].shape == (9, 1)
        with pytest.raises(bigsafe.IndexOverflowError, match=r"onnx\.(Mul|ReduceMax)"):
            model.run(None, {"x": np.ones(30, np.float32)})


LOOP = """(float[N] x) => (y) {{ {prologue}
    y = Loop<body = step (int64 i, bool cond, float[] v) => (bool cond_out, float[] w) {{
        cond_out = Identity(cond)  {body} }}>
        (three, initial_cond, start) }}"""


def build_loop_session(prologue, body, **initializers):
    return create_session(
        build_model(
            LOOP.format(prologue=prologue, body=body), three=3, initial_cond=True, **initializers
        )
    )


def test_loop_body_shapes_are_inferred(caplog):
    body = "c = Unsqueeze(v, last)  m = Mul(c, v)  w = ReduceMax<keepdims = 0>(m, last)"
    model = build_loop_session("start = Identity(x)", body, last=[-1])
    with bigsafe.override(limit=100):
        assert model.run(None, {"x": np.ones(10, np.float32)})[0].shape == (10,)
        with pytest.raises(bigsafe.IndexOverflowError, match="121"):
            model.run(None, {"x": np.ones(11, np.float32)})
    assert caplog.records == []


def test_loop_after_an_oversized_region(events):
    prologue = "c = Unsqueeze(x, last)  m = Mul(c, x)  start = ReduceMax<keepdims = 0>(m, last)"
    model = build_loop_session(
        prologue,
        "s = ReduceMean(big)  t = Add(v, s)  w = Add(t, x)",
        last=[-1],
        big=create_random_array(1500),
    )
    assert_repaired(model, {"x": create_random_array(60)}, 2000, events)


def test_loop_whose_tensors_grow_logs_a_warning_and_has_its_outputs_checked(caplog):
    model = build_loop_session("start = Identity(x)", "w = Concat<axis = 0>(v, v)")
    with caplog.at_level(logging.WARNING, "bigsafe"), bigsafe.override(limit=100):
        assert model.run(None, {"x": create_random_array(5)})[0].shape == (40,)
        with pytest.raises(bigsafe.IndexOverflowError):
            model.run(None, {"x": create_random_array(20)})
    assert len(caplog.records) == 1
    assert any("'Loop'" in gap for gap in bigsafe.status().guards["onnxruntime"].gaps)


def test_local_function_is_repaired(events):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "custom": 1]>
        model (float[1,N] x) => (float[1,N] y) { y = custom.Mix(x) }
        <domain: "custom", opset_import: ["": 18]>
        Mix (v) => (w) { t = Transpose(v)  m = MatMul(t, v)  s = Softmax(m)  w = MatMul(v, s) }""")
    assert_repaired(create_session(model), {"x": create_random_array(1, 40)}, 100, events)


def test_model_that_cannot_be_read(tmp_path, caplog):
    path = tmp_path / "model.onnx"
    path.write_bytes(build_model("(float[N] x) => (float[N] y) { y = Abs(x) }").SerializeToString())
    with bigsafe.override(mode="off"):
        model = onnxruntime.InferenceSession(path)
    path.unlink()
    with bigsafe.override(limit=4):
        assert model.run(None, {"x": -np.ones(4, np.float32)})[0].sum() == 4
        with pytest.raises(bigsafe.IndexOverflowError):
            model.run(None, {"x": np.ones(5, np.float32)})
    with (
        bigsafe.override(mode="strict"),
        pytest.raises(bigsafe.IndexOverflowError, match="cannot check"),
    ):
        model.run(None, {"x": np.ones(1, np.float32)})
    assert len(caplog.records) == 1
    assert any(path.name in gap for gap in bigsafe.status().guards["onnxruntime"].gaps)


RANGE_CONSTANTS = {"zero": np.float32(0), "one": np.float32(1)}
SELECTION = "total = ReduceSum<keepdims = 0>({0})  r = Range(zero, total, one)  y = Abs(r)"


@pytest.mark.parametrize("limit", [8, 1000])
def test_readback_follows_a_rank_that_depends_on_the_feeds(limit, caplog):
    body = "s = Squeeze(x)  u = Unique<axis = 0>(s)  " + SELECTION.format("u")
    model = create_session(build_model(f"(float[B,N] x) => (y) {{ {body} }}", **RANGE_CONSTANTS))
    for x in (np.float32([[1, 1, 2]]), np.float32([[1, 2], [1, 2]]), np.float32([[3, 3]])):
        with bigsafe.override(limit=limit):
            assert model.run(None, {"x": x})[0].tolist() == [0, 1, 2]
    assert not [record for record in caplog.records if record.name == "bigsafe"]


def test_rank_that_depends_on_data_is_reported_and_does_not_fail_a_small_run(caplog):
    body = """n = NonZero(x)  s = Squeeze(n)  c = Cast<to = 1>(s)  """ + SELECTION.format("c")
    body += """  all = Concat<axis = 0>(y, y)  first = Gather(all, s)  lengths = Shape(first)
        kept = Cast<to = 7>(total)  sizes = Min(lengths, kept)  z = ConstantOfShape(sizes)"""
    model = create_session(build_model(f"(float[N] x) => (z) {{ {body} }}", **RANGE_CONSTANTS))
    for x, expected_shape in (([0, 1, 1], (2,)), ([0, 0, 1], ())):
        assert model.run(None, {"x": np.float32(x)})[0].shape == expected_shape
    assert "data-dependent rank" in caplog.text
