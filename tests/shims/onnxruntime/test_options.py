"""The options of a session and of a run apply to every repair, or the repair is declined."""

import copy
import inspect
import pickle
import queue
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
import pytest
import wrapt
from onnxruntime import OrtValue

import bigsafe
from bigsafe_shims.onnxruntime import run_options, session_options
from bigsafe_shims.onnxruntime.errors import ShapeMismatchError
from bigsafe_shims.onnxruntime.run_methods import get_guard
from tests.support import onnx_models
from tests.support.onnx_models import CPU, build_model, create_random_array, create_session


def list_members(options_class):
    return set(session_options.list_public_members(options_class))


def test_every_setter_is_classified():
    assert list_members(onnxruntime.SessionOptions) <= {
        *session_options.COPIED_SETTERS,
        *session_options.RESET_PROPERTIES,
        *session_options.RECORDED_SETTERS,
        *session_options.UNSUPPORTED_SETTERS,
        *session_options.GETTERS,
    }
    assert list_members(onnxruntime.RunOptions) <= {
        *run_options.FORWARDED_SETTERS,
        *run_options.GETTERS,
        run_options.ADAPTER_SETTER,
    }


LORA_INPUTS = "(float[N,8] x, bool[N] keep, float[8,R] a, float[R,8] b) => (y)"
LORA = "t = MatMul(x, a)  u = MatMul(t, b)  z = Add(x, u)"
LORA_SUFFIXES = {
    "bounded selection": """n = NonZero(keep)  i = Squeeze(n, first)
        m = ReduceMax(z, second)  y = Gather(m, i)""",
    "unbounded selection": """k = Cast<to = 7>(keep)  n = ReduceSum<keepdims = 0>(k)
        i = Range(zero, n, one)  m = ReduceMax(z, second)  y = Gather(m, i)""",
    "rows": "y = Identity(z)",
    "mixed rows": "m = ReduceMax(z, first)  y = Max(z, m)",
}


def build_lora_session(suffix):
    constants = {"first": [0], "second": [1], "zero": 0, "one": 1}
    constants = {name: value for name, value in constants.items() if name in LORA_SUFFIXES[suffix]}
    defaults = {"a": np.zeros((8, 0), np.float32), "b": np.zeros((0, 8), np.float32)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    text = f"{LORA_INPUTS} {{ {LORA}  {LORA_SUFFIXES[suffix]} }}"
    return create_session(build_model(text, **defaults, **constants), options=options)


def activate_adapter(directory, rank=2):
    """Return run options that set a and b to ones, and the adapter, which must outlive them."""
    arrays = {"a": np.ones((8, rank), np.float32), "b": np.ones((rank, 8), np.float32)}
    contents, path = onnxruntime.AdapterFormat(), directory / "ones.onnx_adapter"
    contents.set_parameters({name: OrtValue.ortvalue_from_numpy(a) for name, a in arrays.items()})
    contents.export_adapter(str(path))
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(path))
    path.unlink()
    options.add_active_adapter(adapter)
    return options, adapter


def run_with_ort_values(model, feeds, options):
    values = {name: OrtValue.ortvalue_from_numpy(feed) for name, feed in feeds.items()}
    return model.run_with_ort_values(None, values, options)[0].numpy().copy()


def run_with_binding(model, feeds, options):
    binding = model.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y")
    model.run_with_iobinding(binding, options)
    return binding.copy_outputs_to_cpu()[0]


def run_async(model, feeds, options):
    callback_queue = queue.Queue()
    model.run_async(
        None, feeds, lambda results, *_: callback_queue.put(results[0].copy()), None, options
    )
    return callback_queue.get(timeout=30)


def run_with_arrays(model, feeds, options):
    return model.run(None, feeds, options)[0]


@pytest.mark.parametrize("suffix", LORA_SUFFIXES)
@pytest.mark.parametrize(("row_count", "limit"), [(4, 2**31 - 1), (40, 100)])
@pytest.mark.parametrize(
    ("run", "expected"),
    [(run_with_arrays, 17), (run_with_ort_values, 17), (run_with_binding, 1), (run_async, 1)],
)
def test_adapter_applies_as_it_does_unguarded(
    suffix, row_count, limit, run, expected, tmp_path, events, caplog
):
    model, (options, _adapter) = build_lora_session(suffix), activate_adapter(tmp_path)
    feeds = {"x": np.ones((row_count, 8), np.float32), "keep": np.ones(row_count, bool)}
    for settings in ({"mode": "off"}, {"limit": limit}, {"limit": limit}):
        with bigsafe.override(**settings):
            assert run(model, feeds, options)[:, -1].tolist() == [expected] * row_count
            assert run(model, feeds, None)[:, -1].tolist() == [1] * row_count
    assert {event.action for event in events} <= {"chunked", "rerouted"}
    assert (bool(events), caplog.records) == (limit == 100, [])


def test_tensor_that_only_an_adapter_makes_large_is_checked(tmp_path):
    model, (options, _adapter) = build_lora_session("rows"), activate_adapter(tmp_path, rank=12)
    feeds = {"x": np.ones((10, 8), np.float32), "keep": np.ones(10, bool)}
    with bigsafe.override(mode="strict", limit=100):
        assert run_with_arrays(model, feeds, None)[0, 0] == 1
        with pytest.raises(bigsafe.IndexOverflowError, match="120"):
            run_with_arrays(model, feeds, options)


def test_options_that_predate_the_import_are_never_dropped(python, tmp_path):
    script = f"""
        from pathlib import Path
        import numpy as np, bigsafe
        from {__name__} import activate_adapter, build_lora_session, run_with_arrays
        options, adapter = activate_adapter(Path({str(tmp_path)!r}))
        model = build_lora_session("unbounded selection")
        bigsafe.configure(mode="repair", limit=100)
        for count in (4, 40):
            feeds = {{"x": np.ones((count, 8), np.float32), "keep": np.ones(count, bool)}}
            print(run_with_arrays(model, feeds, options)[0, 0])
    """
    result = python(script, check=False, BIGSAFE_MODE="off")
    assert result.stdout == "17.0\n"
    assert "IndexOverflowError" in result.stderr
    assert "a RunOptions object whose creation bigsafe did not see" in result.stderr


TWOS = np.full((32, 32), 2, np.float32)
TWOS_VALUE, TWOS_BYTES = OrtValue.ortvalue_from_numpy(TWOS), TWOS.tobytes()
WEIGHT_SETTERS = {
    "add_initializer": ("w", TWOS_VALUE),
    "add_external_initializers": (["w"], [TWOS_VALUE]),
    "add_external_initializers_from_files_in_memory": (["w.bin"], [TWOS_BYTES], [TWOS.nbytes]),
}


@pytest.mark.parametrize("setter", WEIGHT_SETTERS)
@pytest.mark.parametrize("suffix", LORA_SUFFIXES)
def test_weights_supplied_through_options_are_never_dropped(setter, suffix, tmp_path):
    text = f"(float[N,32] x, bool[N] keep) => (y) {{ z = MatMul(x, w)  {LORA_SUFFIXES[suffix]} }}"
    proto = build_model(text, w=TWOS / 2, first=[0], second=[1], zero=0, one=1)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    getattr(options, setter)(*WEIGHT_SETTERS[setter])
    model = onnxruntime.InferenceSession(tmp_path / "m.onnx", options, CPU)
    feeds = {"x": np.ones((100, 32), np.float32), "keep": np.ones(100, bool)}
    assert (run_with_arrays(model, feeds, None) == 64).all()
    with bigsafe.override(limit=2000):
        if suffix == "rows":  # The user's own session runs each chunk.
            assert (run_with_arrays(model, feeds, None) == 64).all()
        else:
            with pytest.raises(bigsafe.IndexOverflowError, match="supplied through SessionOptions"):
                run_with_arrays(model, feeds, None)


def test_shapes_are_not_inferred_from_a_replaced_initializer(tmp_path):
    proto = build_model(
        "(float[1] x) => (y) { size = Cast<to = 7>(s)  y = Expand(x, size) }", s=np.float32([3])
    )
    path, size = tmp_path / "m.onnx", OrtValue.ortvalue_from_numpy(np.float32([300]))
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0)
    options = onnxruntime.SessionOptions()
    options.add_external_initializers(["s"], [size])
    model = onnxruntime.InferenceSession(path, options, CPU)
    with bigsafe.override(limit=100), pytest.raises(bigsafe.IndexOverflowError, match="300"):
        model.run(None, {"x": create_random_array(1)})


@pytest.mark.parametrize(
    ("key", "is_repaired"), [("session.disable_prepacking", True), ("session.future", False)]
)
def test_config_entry_must_be_known_to_carry_over(key, is_repaired, events):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(key, "1")
    model = create_session(onnx_models.build_long_attention(), options=options)
    with bigsafe.override(limit=20_000), suppress(bigsafe.IndexOverflowError):
        model.run(None, {"x": create_random_array(1, 70, 128)})
    assert [event.action for event in events] == ["chunked" if is_repaired else "raised"]


def test_auxiliary_sessions_get_the_options_as_they_were_at_creation(tmp_path):
    options, level = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level, options.intra_op_num_threads = level.ORT_DISABLE_ALL, 1
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    model = create_session(onnx_models.build_long_attention(), options=options)
    (tmp_path / "optimised.onnx").unlink()
    options.graph_optimization_level = level.ORT_ENABLE_ALL
    options.add_initializer("wq", TWOS_VALUE)
    with bigsafe.override(limit=20_000):
        model.run(None, {"x": create_random_array(1, 70, 128)})
    auxiliary_options = [
        s.get_session_options() for s in get_guard(model).model.session_cache._sessions.values()
    ]
    assert {
        (o.graph_optimization_level, o.get_session_config_entry("session.set_denormal_as_zero"))
        for o in auxiliary_options
    } == {(level.ORT_DISABLE_ALL, "0")}
    assert list(tmp_path.iterdir()) == []


class PicklableSession(onnxruntime.InferenceSession):
    def __getstate__(self):
        def is_native(value):
            return any("onnxruntime" in type(item).__module__ for item in np.ravel([value]))

        return {name: value for name, value in vars(self).items() if not is_native(value)}

    def __setstate__(self, state):
        self.__init__(state["_model_bytes"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_session_subclass_and_methods_can_be_pickled(clone, events):
    proto = build_model("(float[N] x) => (float[N] y) { y = Neg(x) }")
    model, feeds = PicklableSession(proto.SerializeToString()), {"x": np.ones(9, np.float32)}
    with bigsafe.override(limit=4):
        model.run(None, feeds)
        assert clone(model).run(None, feeds)[0].sum() == -9
        assert clone(model.run)(None, feeds)[0].sum() == -9
        assert clone(onnxruntime.InferenceSession.run)(model, None, feeds)[0].sum() == -9
    assert [event.action for event in events] == ["chunked"] * 4
    for cls in (onnxruntime.InferenceSession, onnxruntime.IOBinding):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            assert clone(method).__name__ == name


def test_shape_mismatch_in_a_repair_raises_with_an_event(monkeypatch, events):
    def raise_mismatch(*arguments):
        raise ShapeMismatchError("'y' has the shape [3], not [4]")

    model = create_session(build_model("(float[N] x) => (float[N] y) { y = Neg(x) }"))
    monkeypatch.setattr("bigsafe_shims.onnxruntime.repairs.batch_axes.run_chunks", raise_mismatch)
    with bigsafe.override(limit=4), pytest.raises(bigsafe.IndexOverflowError) as raised:
        model.run(None, {"x": create_random_array(9)})
    assert "'y' has the shape [3], not [4]" in str(raised.value)
    assert raised.value.event == events[-1]
    assert (events[-1].op, events[-1].action, events[-1].value) == ("onnx.Neg", "raised", 9)


def test_custom_op_runs_in_a_repair(events, caplog):
    onnxruntime_extensions = pytest.importorskip("onnxruntime_extensions", reason="no 3.14 build")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    proto = build_model(
        """(float[1,N] x) => (float[] y) { t = Transpose(x)  m = MatMul(t, x)  r = MatMul(x, m)
            y, same = ai.onnx.contrib.NegPos(r) }"""
    )
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    model, feeds = create_session(proto, options=options), {"x": create_random_array(1, 40)}
    with bigsafe.override(limit=200):
        (actual,) = model.run(None, feeds)
    np.testing.assert_allclose(actual, model.run(None, feeds)[0], 1e-5)
    assert [event.action for event in events] == ["chunked"]
    assert "'NegPos'" in caplog.text


def test_run_is_checked_again_on_the_fallback_provider(events):
    class FailingProvider(wrapt.ObjectProxy):
        def run(self, *arguments):
            raise onnxruntime.capi._pybind_state.EPFail("lost the device")

    model = create_session(onnx_models.build_long_attention())
    feeds = {"x": create_random_array(1, 70, 128)}
    model._sess = FailingProvider(model._sess)
    before = get_guard(model)
    with bigsafe.override(mode="report", limit=20_000):
        model.run(None, feeds)
    assert get_guard(model) is not before
    assert [event.action for event in events] == ["reported"] * 2


def test_set_providers_discards_cached_plans(events):
    model = create_session(onnx_models.build_long_attention())
    feeds = {"x": create_random_array(1, 70, 128)}
    with bigsafe.override(limit=20_000):
        (before,) = model.run(None, feeds)
        model.set_providers([("CPUExecutionProvider", {})])
        assert get_guard(model).model.plans == {}
        np.testing.assert_array_equal(model.run(None, feeds)[0], before)
    assert len(events) == 2
