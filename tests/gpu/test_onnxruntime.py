import numpy as np
import onnxruntime
import pytest
import torch

import bigsafe
from tests.support import onnx_models
from tests.support.gpu_checks import (
    ABOVE_2_31,
    assert_refused_before_any_launch,
    assert_rows_match,
    create_random_tensor,
)
from tests.support.onnx_cuda import (
    bind_tensors,
    create_cuda_session,
    needs_cuda_provider,
    run_on_device,
)
from tests.support.onnx_models import build_model

pytestmark = needs_cuda_provider
# CUDA Softmax crashes on short rows here, and is fixed in a later release.
SOFTMAX_IS_BROKEN = onnxruntime.__version__.startswith("1.27.")


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("batch", [8193, 8500])
def test_attention(batch, clip):
    model = create_cuda_session(onnx_models.build_attention(np.float16, clip))
    x = create_random_tensor(batch, 128, 128)
    feeds = {"x": x.cpu().numpy()}
    if clip or SOFTMAX_IS_BROKEN:
        assert_refused_before_any_launch(lambda: model.run(None, feeds))
    result = torch.from_numpy(model.run(None, feeds)[0]).cuda()
    for rows, actual in zip(x.split(1000), result.split(1000), strict=True):
        torch.testing.assert_close(actual, run_on_device(model, rows), rtol=5e-3, atol=5e-3)


OPS = {
    "Softmax": ("y = Softmax(x)", {}, lambda x: x.softmax(-1)),
    "Clip": ("y = Clip(x, a, b)", {"a": np.half(-1), "b": np.half(1)}, lambda x: x.clamp(-1, 1)),
    "Pad": ("y = Pad(x, p)", {"p": [0, 1, 0, 3]}, lambda x: torch.nn.functional.pad(x, (1, 3))),
}


@pytest.mark.parametrize(
    ("io_mode", "is_static"), [("host", False), ("bound", False), ("bound", True)]
)
@pytest.mark.parametrize("op", OPS)
def test_single_op(op, io_mode, is_static):
    body, weights, reference = OPS[op]
    x = create_random_tensor(ABOVE_2_31 // 128, 128)
    rows, columns = len(x) if is_static else "N", reference(x[:1]).shape[1]
    text = f"(float16[{rows},128] x) => (float16[{rows},{columns}] y) {{ {body} }}"
    model = create_cuda_session(build_model(text, **weights))
    if io_mode == "bound":
        run, y = bind_tensors(model, x, (len(x), columns))
    else:
        feeds = {"x": x.cpu().numpy()}

        def run():
            return torch.from_numpy(model.run(None, feeds)[0]).cuda()

    if op != "Softmax" or SOFTMAX_IS_BROKEN:
        assert_refused_before_any_launch(run)
    result = run()
    assert_rows_match(y if io_mode == "bound" else result, reference, x, tolerance=1e-3)


def test_device_values_and_outputs_that_the_runtime_allocates(events):
    model = create_cuda_session(build_model("(float[N,8] x) => (float[N,8] y) { y = Softmax(x) }"))
    x = np.random.default_rng(0).normal(size=(50, 8)).astype(np.float32)
    x[49] = -np.inf
    value = onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda", 0)
    binding = model.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cuda")
    with bigsafe.override(limit=64):
        model.run_with_iobinding(binding)
        (from_values,) = model.run_with_ort_values(None, {"x": value})
    assert binding.get_outputs()[0].device_name() == "cuda"
    for result in (binding.copy_outputs_to_cpu()[0], from_values.numpy()):
        np.testing.assert_allclose(result, model.run(None, {"x": x})[0], rtol=1e-6)
    assert [event.action for event in events] == ["rerouted", "chunked"]


@pytest.mark.parametrize("shape", [(2**24 + 1,), (65_537, 257), (2**24 + 65_537, 257)])
@pytest.mark.parametrize("action", ["rerouted", "chunked"])
def test_clip_whose_grid_would_be_too_small(shape, action, events):
    """The last shape exceeds 2^32, and the default last chunk of its repair has such a grid."""
    x, (body, weights, reference) = create_random_tensor(*shape), OPS["Clip"]
    if action == "chunked":  # The kernel requires both bounds.
        body, weights, reference = "y = Clip(x, a)", {"a": weights["a"]}, lambda x: x.clamp(-1)
    model = create_cuda_session(
        build_model(f"(float16[] x) => (float16[] y) {{ {body} }}", **weights)
    )
    run, y = bind_tensors(model, x)
    if len(shape) == 1:
        with bigsafe.override(mode="off"):
            run()
        assert y[-1].isnan()
    run()
    assert_rows_match(y, reference, x, tolerance=0)
    assert [event.action for event in events] == [action]


UNARY_OPS = "Abs Ceil Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sqrt Tanh Softmax LogSoftmax"


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {op}(x)" for op in UNARY_OPS.split()),
        *(f"y = {op}(x, row)" for op in ("Add", "Div", "Max", "Min", "Mul", "Sub")),
        "y = Clip(x, low, high)",
        "y = Gather<axis = 1>(x, indices)",
        "y = LayerNormalization(x, row, row)",
        "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, row)",
    ],
)
def test_kernels_agree_with_the_runtimes_own(body, events):
    weights = {"row": onnx_models.create_random_array(37), "indices": np.arange(37) - 20}
    weights |= {"low": np.float32(-1), "high": np.float32(1)}
    used_weights = {name: value for name, value in weights.items() if name in body}
    model = create_cuda_session(
        build_model(f"(float[N,37] x) => (float[N,37] y) {{ {body} }}", **used_weights)
    )
    x = create_random_tensor(50, 37, dtype=torch.float32)
    x[1, 0], x[2, 5], x[3, 9], x[4], x[5] = torch.nan, torch.inf, -torch.inf, -torch.inf, 0
    expected = run_on_device(model, x)
    with bigsafe.override(limit=64, allow="aten.*"):
        actual = run_on_device(model, x)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert [event.action for event in events] == ["rerouted"]


def test_kernel_takes_bfloat16(events):
    model = create_cuda_session(
        build_model("(bfloat16[N,37] x) => (bfloat16[N,37] y) { y = Softmax(x) }")
    )
    x = create_random_tensor(50, 37, dtype=torch.bfloat16)
    with bigsafe.override(limit=64, allow="aten.*"):
        actual = run_on_device(model, x)
    torch.testing.assert_close(actual, x.softmax(1))
    assert [event.action for event in events] == ["rerouted"]
