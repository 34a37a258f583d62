import pytest
import torch

import bigsafe
from tests.support.gpu_checks import create_random_tensor

pytest.importorskip("cupy")
aten = torch.ops.aten
NORMS = {
    "layer": lambda x, weight, bias: aten.native_layer_norm(x, weight.shape, weight, bias, 1e-5),
    "rms": lambda x, weight, bias: aten._fused_rms_norm(x, weight.shape, weight, None),
}


@pytest.mark.parametrize(
    ("norm", "dtype", "length", "offset"),
    [
        *[("layer", torch.float16, n, 0) for n in (1, 7, 64, 1001, 4096, 50_000, 262_147)],
        ("layer", torch.float16, 1024, 1),
        ("layer", torch.bfloat16, 768, 0),
        ("layer", torch.float32, 130, 0),
        ("layer", torch.float64, 300, 0),
        ("rms", torch.bfloat16, 8192, 0),
        ("rms", torch.float32, 3, 0),
    ],
)
def test_matches_torch(norm, dtype, length, offset, events):
    x = (create_random_tensor(37 * length + offset, dtype=dtype) + 3)[offset:].view(37, length)
    x[3, 0], x[4, -1], x[5] = torch.nan, torch.inf, 0
    weight, bias = create_random_tensor(2, length, dtype=dtype)
    expected = NORMS[norm](x, weight, bias)
    with bigsafe.override(limit=36):
        actual = NORMS[norm](x, weight, bias)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5 if dtype != torch.float64 else 1e-12)
    tolerances = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    # The effect of an infinity on the rest of its row differs between torch's own kernels.
    finite = torch.arange(37) != 4
    assert actual[0][4, -1].isnan()
    for actual_output, expected_output in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_output[finite], expected_output[finite], **tolerances)
    assert [event.action for event in events] == ["rerouted"]


def test_runs_on_the_callers_stream_and_copies_nothing():
    x = torch.zeros(4096, 1024, device="cuda")
    source = create_random_tensor(4096, 1024, dtype=torch.float32)
    with bigsafe.override(limit=1024):
        torch.layer_norm(x, (1024,))
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            y = torch.layer_norm(x.copy_(source), (1024,))
    torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * y.nbytes
    torch.testing.assert_close(y, torch.layer_norm(source, (1024,)))


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(37, 1001), (37, 64, 1), (1, 70_000)])
def test_softmax_and_its_gradient(op, dtype, shape, events):
    x = create_random_tensor(*shape, dtype=dtype).requires_grad_()
    x.data[-1, 0] = -torch.inf
    expected = op(x, 1)
    with bigsafe.override(limit=36):
        actual = op(x, 1)
    torch.testing.assert_close(actual, expected, check_stride=True)
    grad_output = torch.rand_like(x) / shape[1]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, grad_output) for y in (actual, expected))
    )
    assert [event.action for event in events] == ["rerouted"]
