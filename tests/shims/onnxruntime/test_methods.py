"""Each run method, with each type of feed."""

import queue
import re

import numpy as np
import onnxruntime
import pytest
from onnxruntime import OrtValue
from onnxruntime.capi import _pybind_state as native

import bigsafe
from bigsafe_shims.onnxruntime.run_methods import get_guard
from tests.support.onnx_models import CPU, build_model, create_session

X = np.arange(60, dtype=np.float32).reshape(20, 3)


@pytest.fixture
def model():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # run_async needs a pool.
    text = "(float[B,3] x) => (float[3,B] y, float[B,3] z) { y = Transpose(x)  z = Neg(x) }"
    return create_session(build_model(text), options=options)


def run_async(model):
    callback_queue = queue.Queue()
    model.run_async(None, {"x": X}, lambda *arguments: callback_queue.put(arguments), "token")
    results, token, error = callback_queue.get(timeout=30)
    assert (token, error) == ("token", "")
    return results


def run_with_ort_values(model):
    results = model.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(X)})
    return [result.numpy().copy() for result in results]


def run_with_vectors(model):
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(OrtValue.ortvalue_from_numpy(X)._get_c_value())
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    options = onnxruntime.RunOptions()
    model.run_with_ortvaluevector(options, ["x"], feeds, ["y", "z"], fetches, [cpu, cpu])
    return [fetches[i].numpy().copy() for i in range(2)]


def run_with_binding(model):
    binding = model.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    binding.bind_output(name="z", device_type="cpu")
    model.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_with_bound_buffers(model):
    y, z = np.empty((3, 20), np.float32), np.empty((20, 3), np.float32)
    binding = model.io_binding()
    binding.bind_cpu_input("x", X[:2])
    binding.clear_binding_inputs()
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", OrtValue.ortvalue_from_numpy(z))
    model.run_with_iobinding(binding)
    return y, z


def run_after_set_providers(model):
    model.set_providers(CPU)
    return model.run(None, {"x": X})


RUN_METHODS = {
    "keywords": lambda model: model.run(input_feed={"x": X}, output_names=["z", "y"])[::-1],
    "lists": lambda model: model.run([], {"x": X.tolist()}),
    "strided": lambda model: model.run(None, {"x": np.asfortranarray(X)}),
    "OrtValue": lambda model: model.run(None, {"x": OrtValue.ortvalue_from_numpy(X)}),
    "run_async": run_async,
    "run_with_ort_values": run_with_ort_values,
    "run_with_ortvaluevector": run_with_vectors,
    "binding": run_with_binding,
    "bound buffers": run_with_bound_buffers,
    "set_providers": run_after_set_providers,
}


@pytest.mark.parametrize("method", RUN_METHODS)
@pytest.mark.parametrize(("limit", "actions"), [(60, []), (25, ["chunked"])])
def test_run_returns_expected_outputs(model, method, limit, actions, events, caplog):
    with bigsafe.override(limit=limit):
        y, z = RUN_METHODS[method](model)
    np.testing.assert_array_equal(y, X.T, strict=True)
    np.testing.assert_array_equal(z, -X, strict=True)
    assert [event.action for event in events] == actions
    assert not caplog.records


@pytest.mark.parametrize("method", RUN_METHODS)
def test_strict_mode_raises(model, method):
    with bigsafe.override(mode="strict", limit=25), pytest.raises(bigsafe.IndexOverflowError):
        RUN_METHODS[method](model)


@pytest.mark.parametrize(
    "arguments",
    [
        (None, {}),
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X.T}),
        (None, {"x": X.ravel()}),
        (None, {"x": X, "extra": X}),
        (["nothing"], {"x": X}),
        (None,),
        (None, {"x": X}, None, 4),
    ],
)
def test_runtime_errors_keep_their_type_and_text(model, arguments, caplog):
    errors = []
    for mode in ("off", "strict"):
        with bigsafe.override(mode=mode, limit=25), pytest.raises(Exception, match=r"\w") as caught:
            model.run(*arguments)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    assert not caplog.records


@pytest.mark.parametrize(
    ("feed", "output_name", "message"),
    [
        (X, "w", "output_names contains 'w', but the model's outputs are ['y', 'z']"),
        (X.T, "y", "feed 'x' has shape (3, 20), expected ['B', 3]"),
    ],
)
def test_validation_error_names_the_value(model, feed, output_name, message):
    loaded_model = get_guard(model).model
    with pytest.raises(ValueError, match=re.escape(message)):
        loaded_model.validate_arguments(loaded_model.to_buffers({"x": feed}), [output_name])


THIRD_PARTY_WRAPPER_SCRIPT = """
    import numpy, onnx.parser, onnxruntime
    run = onnxruntime.InferenceSession.run
    onnxruntime.InferenceSession.run = lambda self, {}: run(self, names, feeds)
    import bigsafe
    text = '<ir_version: 8, opset_import: ["": 17]> m (float[N] x) => (y) {{ y = Neg(x) }}'
    model = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    x = {{"x": numpy.ones(1, "f")}}
    print(model.run({})[0])
"""


def test_third_party_wrapper_receives_the_original_arguments(python):
    result = python(THIRD_PARTY_WRAPPER_SCRIPT.format("names, feeds, **options", "None, x"))
    assert result.stdout == "[-1.]\n"
    assert "not checked" not in result.stderr


@pytest.mark.parametrize(
    "signature_and_call",
    [("names, feeds, label", "None, x, label='a'"), ("feeds, names=None", "x")],
)
def test_third_party_signature_is_reported_as_unchecked(signature_and_call, python):
    result = python(THIRD_PARTY_WRAPPER_SCRIPT.format(*signature_and_call))
    assert result.stdout == "[-1.]\n"
    assert "not checked" in result.stderr


def test_corrupt_model_gets_the_runtimes_error():
    with pytest.raises(native.InvalidProtobuf):
        onnxruntime.InferenceSession(b"not a model")


def test_known_cpu_bug_at_real_size_raises_in_strict_mode():
    text = "(float[N,1] x) => (float[N,1] y) { y = LayerNormalization(x, scale, bias) }"
    model = create_session(build_model(text, scale=np.float32([1]), bias=np.float32([0.5])))
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        model.run(None, {"x": np.zeros((2**31, 1), np.float32)})
