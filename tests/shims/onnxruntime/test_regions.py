"""Runs that cannot be split along a batch axis: chunked regions, and rerouted nodes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigsafe
from bigsafe_shims.onnxruntime.execution import memory, session_cache
from bigsafe_shims.onnxruntime.repairs import stages
from bigsafe_shims.onnxruntime.run_methods import get_guard
from tests.support import onnx_models
from tests.support.onnx_models import (
    REGION_BODIES,
    build_model,
    build_region_model,
    create_random_array,
    create_session,
)


@pytest.fixture
def bound_sizes(monkeypatch):
    """The element count of each buffer that is bound to an auxiliary session."""
    sizes, run_with_binding = [0], memory.run_with_binding

    def spy(session, inputs, outputs, options):
        results = run_with_binding(session, inputs, outputs, options)
        sizes.extend(np.prod(buffer.shape) for buffer in (*inputs.values(), *results.values()))
        return results

    monkeypatch.setattr(memory, "run_with_binding", spy)
    return sizes


@pytest.mark.parametrize("body", REGION_BODIES)
@settings(max_examples=6)
@given(height=st.integers(17, 40), width=st.integers(17, 40), limit=st.integers(700, 1100))
def test_result_is_unchanged(body, height, width, limit):
    shape = (1, 4, height, width)
    model = create_session(build_region_model(body, shape))
    feeds = {"x": create_random_array(*shape)}
    with bigsafe.override(limit=limit):
        actual = model.run(None, feeds)
    np.testing.assert_allclose(actual[0], model.run(None, feeds)[0], atol=1e-4, strict=True)
    assert bigsafe.events()[-1].action in ("chunked", "rerouted")


@pytest.mark.parametrize("clip", [False, True])
def test_attention_at_batch_1_never_materializes_its_scores(clip, bound_sizes, monkeypatch):
    allocated, allocate = [], stages.RunState.allocate

    def spy(state, tensor):
        allocated.append(tensor.name)
        return allocate(state, tensor)

    monkeypatch.setattr(stages.RunState, "allocate", spy)
    model = create_session(onnx_models.build_long_attention(clip=clip))
    feeds = {"x": create_random_array(1, 300, 128)}
    with bigsafe.override(limit=50_000):
        (actual,) = model.run(None, feeds)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-5)
    assert allocated == ["mixed"]
    assert max(bound_sizes) <= 50_000


def test_convolution_stack_is_one_region():
    body = """a = Conv<pads = [1, 1, 1, 1]>(x, wide)  b = Relu(a)
        c = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(b)  y = Conv(c, narrow)"""
    weights = {"wide": create_random_array(32, 1, 3, 3), "narrow": create_random_array(1, 32, 1, 1)}
    model = create_session(build_model(f"(float[1,1,H,W] x) => (y) {{ {body} }}", **weights))
    feeds = {"x": create_random_array(1, 1, 201, 180)}
    with bigsafe.override(limit=200_000):
        (actual,) = model.run(None, feeds)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-4)
    (entry,) = get_guard(model).model.plans.values()
    assert [len(stage.nodes) for stage in entry.staged_plan.stages] == [4]


def test_sessions_are_built_once_with_the_users_options_under_concurrent_runs(
    tmp_path, monkeypatch
):
    built, create = [], session_cache._create_session
    monkeypatch.setattr(
        session_cache, "_create_session", lambda *args: built.append(create(*args)) or built[-1]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    model = create_session(onnx_models.build_long_attention(), options=options)
    original = path.read_bytes()

    def check_run(length):
        feeds = {"x": create_random_array(1, length, 128)}
        with bigsafe.override(limit=30_000):
            (actual,) = model.run(None, feeds)
        np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_run, [100, 120, 100, 130] * 6))
    assert len(built) == 3
    assert {auxiliary.get_session_options().intra_op_num_threads for auxiliary in built} == {1}
    assert (path.read_bytes(), options.optimized_model_filepath) == (original, str(path))


def save_as_ort_format(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := path.with_suffix(".ort"))
    create_session(model, options=options)
    return path


def serialize_with_typed_fields(model, path):
    for weight in model.graph.initializer:
        array = onnx.numpy_helper.to_array(weight)
        weight.CopyFrom(onnx.helper.make_tensor(weight.name, weight.data_type, array.shape, array))
    return model.SerializeToString()


def save_model(model, path, **options):
    onnx.save(model, path, "protobuf", **options)
    return path


MODEL_FORMATS = {
    "path": lambda model, path: str(save_model(model, path)),
    "external data": lambda *args: save_model(
        *args, save_as_external_data=True, size_threshold=100
    ),
    "typed fields": serialize_with_typed_fields,
    "ort": save_as_ort_format,
    "ort bytes": lambda *args: save_as_ort_format(*args).read_bytes(),
}


@pytest.mark.parametrize("model_format", MODEL_FORMATS)
def test_each_model_format_is_repaired(model_format, tmp_path, events):
    (directory := tmp_path / "modèle 1").mkdir()
    source = MODEL_FORMATS[model_format](
        onnx_models.build_long_attention(), directory / "Model.ONNX"
    )
    model, feeds = onnxruntime.InferenceSession(source), {"x": create_random_array(1, 70, 128)}
    with bigsafe.override(limit=5000):  # Under the size of a weight.
        (actual,) = model.run(None, feeds)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], atol=1e-5)
    assert [event.action for event in events] == ["chunked"]


def test_overridden_or_modified_weights_are_refused(tmp_path):
    path = save_model(onnx_models.build_long_attention(), tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    other = onnxruntime.OrtValue.ortvalue_from_numpy(create_random_array(128, 128))
    options.add_initializer("wq", other)
    models = [create_session(onnx.load(path), options=options), onnxruntime.InferenceSession(path)]
    save_model(onnx_models.build_long_attention(clip=True), path)
    for model in models:
        with bigsafe.override(limit=20_000), pytest.raises(bigsafe.IndexOverflowError):
            model.run(None, {"x": create_random_array(1, 70, 128)})


def test_model_over_2_gb(tmp_path, events):
    rows = 2**23 + 5
    with (tmp_path / "table.bin").open("wb") as file:  # Sparse, so it uses no disk space.
        file.seek((rows - 1) * 256)
        file.write(bytes(range(256)))
    model = build_model("(int64[N] indices) => (uint8[N,256] y) { y = Gather(table, indices) }")
    table = model.graph.initializer.add(
        name="table", data_type=2, dims=[rows, 256], data_location=1
    )
    table.external_data.add(key="location", value="table.bin")
    path = save_model(model, tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"indices": np.array([-1, 0])})
    assert actual.tolist() == [list(range(256)), [0] * 256]
    assert [event.action for event in events] == ["rerouted"]


def test_outputs_that_are_feeds_constants_or_views():
    text = "(float[1,N] x) => (y, z, w) { y = Softmax(x)  z = Identity(x)  w = Identity(c) }"
    model = create_session(build_model(text, c=create_random_array(3)))
    x = create_random_array(1, 99)
    with bigsafe.override(limit=10):
        y, z, w = model.run(None, {"x": x})
        (only_output,) = model.run(["y"], {"x": x.tolist()})
    assert (y.sum(), z.tolist(), w.tolist()) == (
        pytest.approx(1),
        x.tolist(),
        create_random_array(3).tolist(),
    )
    assert not np.shares_memory(z, x)
    np.testing.assert_array_equal(only_output, y)


def test_plan_follows_a_size_that_is_fed_by_pointer():
    text = "(float[1] x, int64[2] size) => (y) { e = Expand(x, size)  y = ReduceSum(e) }"
    model, size = create_session(build_model(text)), np.zeros(2, np.int64)
    binding = model.io_binding()
    binding.bind_cpu_input("x", np.ones(1, np.float32))
    binding.bind_input("size", "cpu", 0, np.int64, [2], size.ctypes.data)
    for size[:] in ([20, 30], [40, 25]):
        binding.bind_output("y")
        with bigsafe.override(limit=100):
            model.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0] == size.prod()
