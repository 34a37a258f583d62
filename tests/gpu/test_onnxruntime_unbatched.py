"""Runs with no batch axis to split: chunked regions, and nodes rerouted through CuPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import bigsafe
from tests.support import onnx_models
from tests.support.gpu_checks import ABOVE_2_31, ABOVE_2_32, assert_rows_match, create_random_tensor
from tests.support.onnx_cuda import create_cuda_session, needs_cuda_provider, run_on_device
from tests.support.onnx_models import REGION_BODIES, build_model, build_region_model

pytestmark = needs_cuda_provider


@pytest.fixture(autouse=True)
def cupy():
    pytest.importorskip("cupy")


@pytest.mark.parametrize("body", REGION_BODIES)
def test_small_regions_from_host_and_device(body, events):
    x = onnx_models.create_random_array(1, 4, 37, 29)
    proto = build_region_model(body, x.shape)
    (expected,) = onnx_models.create_session(proto).run(None, {"x": x})
    model = create_cuda_session(proto)
    with bigsafe.override(limit=900):
        (from_host,) = model.run(None, {"x": x})
        with bigsafe.override(allow="aten.*"):
            from_device = run_on_device(model, torch.from_numpy(x).cuda(), expected.shape)
    for actual in (from_host, from_device.cpu().numpy()):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)
    assert [event.op[:5] for event in events] == ["onnx."] * 2


@pytest.mark.parametrize("clip", [False, True])
def test_attention_at_batch_1_with_scores_above_2_32(clip, events):
    proto = onnx_models.build_long_attention(np.float16, clip)
    x = create_random_tensor(1, 16_900, 128)
    actual = run_on_device(create_cuda_session(proto), x)
    assert [event.action for event in events] == ["chunked"]
    weights = {w.name: w for w in proto.graph.initializer}
    q, k, v = (
        (
            x[0].float()
            @ torch.tensor(onnx_models.numpy_helper.to_array(weights[name])).cuda().float()
        )
        .view(-1, 16, 8)
        .unbind(1)
        for name in ("wq", "wk", "wv")
    )
    bound = 1 if clip else torch.inf
    heads = [
        (a @ b.T * 0.35).clamp(-bound, bound).softmax(1) @ c
        for a, b, c in zip(q, k, v, strict=True)
    ]
    torch.testing.assert_close(actual[0].float(), torch.cat(heads, 1), rtol=1e-2, atol=5e-3)


def test_convolution_stack_on_one_image(events):
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, wide)  b = Relu(a)  y = Conv(b, narrow)"
    wide = create_random_tensor(32, 1, 3, 3) / 3
    narrow = create_random_tensor(1, 32, 1, 1) / 6
    x = create_random_tensor(1, 1, 12_001, 11_500)
    weights = {"wide": wide.cpu().numpy(), "narrow": narrow.cpu().numpy()}
    actual = run_on_device(
        create_cuda_session(build_model(f"(float16[1,1,H,W] x) => (y) {{ {body} }}", **weights)), x
    )
    assert [event.action for event in events] == ["chunked"]
    padded = functional.pad(x, (1, 1, 1, 1))
    for top in range(0, x.shape[2], 1000):
        expected = functional.conv2d(
            functional.conv2d(padded[:, :, top : top + 1002], wide).relu(), narrow
        )
        torch.testing.assert_close(actual[:, :, top : top + 1000], expected, rtol=1e-2, atol=1e-2)


def run_on_row(body, x, shape=None, **weights):
    return run_on_device(
        create_cuda_session(build_model(f"(float16[N] x) => (y) {{ {body} }}", **weights)), x, shape
    )


def compute_sum(x, function):
    return sum(function(chunk.float()).sum(dtype=torch.float64) for chunk in x.split(2**28)).item()


def test_softmaxes_of_one_row(events):
    x = create_random_tensor(ABOVE_2_32)
    x[[5, -5]] = 25
    shift = np.log(compute_sum(x, torch.exp))
    for op, transform in (("LogSoftmax", torch.clone), ("Softmax", torch.exp)):
        actual = run_on_row(f"y = {op}(x)", x).view(-1, 1024)
        assert_rows_match(
            actual, lambda x, f=transform: f(x.float() - shift).half(), x.view(-1, 1024)
        )
    assert [event.action for event in events] == ["rerouted"] * 2


def test_layer_norm_of_one_row(events):
    x = create_random_tensor(ABOVE_2_31 // 1024 * 1024) + 1
    mean = compute_sum(x, torch.clone) / len(x)
    deviation = (compute_sum(x, lambda x: (x - mean) ** 2) / len(x) + 1e-5) ** 0.5
    actual = run_on_row("y = LayerNormalization(x, x)", x).view(-1, 1024)
    assert_rows_match(
        actual, lambda x: ((x.float() - mean) / deviation * x).half(), x.view(-1, 1024)
    )
    assert [event.action for event in events] == ["rerouted"]


def test_copies_and_reductions_of_one_row(events):
    x = create_random_tensor(ABOVE_2_32)
    x[-3] = 99
    indices = [0, 2**31 + 1, 2**32 + 1, -3]
    assert (
        run_on_row("y = Gather(x, indices)", x, [4], indices=indices).tolist()
        == x[indices].tolist()
    )
    assert run_on_row("y = ReduceMax(x)", x, [1]).item() == 99
    sliced = run_on_row("y = Slice(x, a, b, zero, a)", x, x[3::3].shape, a=[3], b=[2**40], zero=[0])
    assert torch.equal(sliced, x[3::3])
    half = x[: len(x) // 2]
    concatenated = run_on_row("y = Concat<axis = 0>(x, x)", half, x.shape)
    assert all(torch.equal(chunk, half) for chunk in concatenated.chunk(2))
    assert [event.action for event in events] == ["rerouted"] * 4
