import sys

import pytest
import torch
from torch.nn import functional

import bigsafe
from tests.support.gpu_checks import (
    ABOVE_2_31,
    ABOVE_2_32,
    assert_refused_before_any_launch,
    assert_rows_match,
    create_random_tensor,
    poison_memory,
    run_and_assert_repaired,
    run_within_memory_budget,
)
from tests.support.torch_samples import LAYOUTS, SAMPLES, assert_same, make_tensors

INEXACT_IN_HALF = ("long cumsum", "long logcumsumexp", "long cumprod", "large grid_sample")
CPU_ONLY = ("large antialiased lanczos",)


def assert_refused_then_repaired(function, x, events, action):
    assert_refused_before_any_launch(lambda: function(x))
    poison_memory(2 * x.nbytes)
    assert_rows_match(run_within_memory_budget(function, x), function, x)
    assert [event.action for event in events] == ["raised", action]


@pytest.mark.parametrize("action", ["rerouted", "chunked"])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norm(name, action, events, monkeypatch):
    if action == "chunked":
        monkeypatch.setitem(sys.modules, "cupy", None)
    else:
        pytest.importorskip("cupy")
    affine = create_random_tensor(2 if name == "layer_norm" else 1, 1024)
    x = create_random_tensor(ABOVE_2_32 // 1024, 1024)
    assert_refused_then_repaired(
        lambda x: getattr(functional, name)(x, (1024,), *affine), x, events, action
    )


def test_cummax(events):
    assert_refused_then_repaired(
        lambda x: tuple(x.cummax(1)),
        create_random_tensor(ABOVE_2_32 // 4096, 4, 1024),
        events,
        "chunked",
    )


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("view", [False, True])
def test_pad(mode, view, events):
    x = (
        create_random_tensor(129, 256, 256, 256)[:, :1]
        if view
        else create_random_tensor(ABOVE_2_31 // 2**18, 4, 256, 256)
    )
    assert_refused_then_repaired(
        lambda x: functional.pad(x, (1, 2, 3, 4), mode), x, events, "chunked"
    )


@pytest.mark.parametrize(
    "function", [lambda x: functional.layer_norm(x, (1024,)), lambda x: x.softmax(1)]
)
def test_backward(function):
    def compute_gradient(x, grad_output):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, grad_output)

    x, grad_output = create_random_tensor(4097, 1024, 1024), create_random_tensor(4097, 1024, 1024)
    assert_rows_match(
        compute_gradient(x, grad_output), compute_gradient, x, grad_output, tolerance=5e-3
    )


def make_strided_rows(rows, columns, stride):
    buffer = torch.full(
        ((rows - 1) * stride + columns,), torch.nan, dtype=torch.half, device="cuda"
    )
    return buffer, buffer.as_strided((rows, columns), (stride, 1)).copy_(
        create_random_tensor(rows, columns)
    )


def assert_product(result, a, b):
    expected = a.contiguous().double() @ b.double()
    torch.testing.assert_close(result.double(), expected, rtol=2e-3, atol=2e-3 * a.shape[1] ** 0.5)


@pytest.mark.parametrize(("rows", "stride"), [(2, 2**30 + 64), (8, 2**30 + 64), (3, 2**31 + 64)])
def test_mm_with_a_huge_row_stride(rows, stride, events):
    (_, a), b = make_strided_rows(rows, 4096, stride), create_random_tensor(4096, 4096)
    assert_refused_before_any_launch(lambda: torch.mm(a, b))
    assert_product(torch.mm(a, b), a, b)
    assert events[-1].action == "chunked"


def test_mm_into_an_interleaved_output():
    buffer, rows = make_strided_rows(4, 65536 + 64, 2**31 - 8)
    a, out, b = rows[:, :65536], rows[:, 65536:], create_random_tensor(65536, 64)
    before = a.clone()
    assert_refused_before_any_launch(lambda: torch.mm(a, b, out=out))
    assert torch.mm(a, b, out=out) is out
    assert_product(out, before, b)
    assert torch.equal(a, before)
    rows.fill_(torch.nan)
    assert buffer.isnan().all()


def test_mm_with_a_huge_number_of_rows(events):
    b = create_random_tensor(2, 2)
    assert_refused_then_repaired(
        lambda a: torch.mm(a, b), create_random_tensor(2**31 + 8, 2), events, "chunked"
    )


def test_mm_with_a_huge_inner_size():
    a = torch.zeros(2, 2**31 + 8, dtype=torch.half, device="cuda")
    a[:, :: 2**22], a[1, -1] = 1, 7
    assert torch.mm(a, a[:1].T).flatten().tolist() == [513, 513]
    assert torch.mm(a, a[1:].T).flatten().tolist() == [513, 562]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", SAMPLES)
def test_every_rule_under_a_lowered_limit(name, dtype):
    function, shapes = SAMPLES[name]
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    if dtype == torch.float16 and name.startswith(INEXACT_IN_HALF):
        pytest.skip(
            "torch's own kernel accumulates error in half precision, and the repair does not"
        )
    if name in CPU_ONLY:
        pytest.skip("torch has no CUDA kernel for it")
    layouts = LAYOUTS[:: 1 if dtype == torch.float32 else 2]
    # torch's own channels-last backward of this pool ignores the padding, at any size.
    for layout in ["contiguous"] if name.startswith("large avg_pool") else layouts:
        expected = function(*make_tensors(shapes(9, 7, 5), layout, dtype, "cuda"))
        with bigsafe.override(limit=250):
            actual = function(*make_tensors(shapes(9, 7, 5), layout, dtype, "cuda"))
        assert_same(actual, expected, rtol=tolerance, atol=tolerance)


def test_override_reaches_the_backward_thread(events):
    y = create_random_tensor(9, 8).requires_grad_().softmax(1)
    with bigsafe.override(limit=16):
        y.backward(torch.ones_like(y))
    assert [event.op for event in events] == ["aten._softmax_backward_data"]


def test_repair_can_be_captured_in_a_cuda_graph():
    x, graph = create_random_tensor(64, 32), torch.cuda.CUDAGraph()
    with bigsafe.override(limit=256), torch.cuda.graph(graph):
        y = functional.layer_norm(x, (32,))
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, functional.layer_norm(x, (32,)))


def test_grouped_product_with_experts_past_the_limit():
    x, experts = (
        create_random_tensor(*shape, dtype=torch.bfloat16)
        for shape in [(64, 2048), (272, 4096, 2048)]
    )
    offsets = torch.tensor([16] * 271 + [64], dtype=torch.int32, device="cuda")
    result = run_and_assert_repaired(torch._grouped_mm, x, experts.mT, offsets)
    assert_product(result[:16].float() / 8, x[:16] / 8, experts[0].T)
    assert_product(result[16:].float() / 8, x[16:] / 8, experts[-1].T)


def test_chunk_cat_into_a_large_output():
    tensors = list(create_random_tensor(3, ABOVE_2_31 // 2**17, 2**16))
    assert torch.equal(
        run_and_assert_repaired(torch._chunk_cat, tensors, 0, len(tensors[0])),
        torch.cat(tensors, 1),
    )


def test_arange():
    poison_memory(8 * ABOVE_2_32)
    result = torch.arange(2**32 + 1024, device="cuda")
    for start in range(0, len(result), 2**28):
        chunk = result[start : start + 2**28]
        assert torch.equal(chunk, torch.arange(start, start + len(chunk), device="cuda"))


def test_adaptive_average_whose_lengths_multiply_past_the_limit():
    x = torch.arange(64.0, device="cuda").view(1, 1, 64, 1)
    result = functional.adaptive_avg_pool2d(x, (2**26, 1))
    assert torch.equal(result, x.repeat_interleave(2**20, 2))


def test_adaptive_max_pool(events):
    def run_pool(x):
        return functional.adaptive_max_pool2d(x, 1024, return_indices=True)

    assert_refused_then_repaired(
        run_pool, create_random_tensor(2049, 1, 1024, 1024), events, "chunked"
    )


def test_nll_loss_backward():
    def compute_gradient(x, target):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(functional.nll_loss(x, target, reduction="sum"), x)

    x = create_random_tensor(2049, 1024, 32, 32)
    target = torch.randint(1024, (2049, 32, 32), device="cuda")
    assert_rows_match(compute_gradient(x, target), compute_gradient, x, target, tolerance=0)


@pytest.mark.parametrize(("row", "weighted"), [((6, 129), True), ((128,), False)])
def test_layer_norm_gradients_of_many_short_rows(row, weighted, events):
    x, dy = create_random_tensor(2, 100_000, *row, dtype=torch.float32)
    weight, bias = (
        t.requires_grad_() for t in create_random_tensor(2, *row, dtype=torch.float32).unbind()
    )
    y = torch.layer_norm(x, row, weight if weighted else None, bias)
    expected = dy.sum(0), (dy * torch.layer_norm(x, row)).sum(0)
    actual = torch.autograd.grad(y, [bias, weight][: 1 + weighted], dy)
    torch.testing.assert_close(actual, expected[: len(actual)], rtol=1e-3, atol=1e-2)
    assert [event.action for event in events] == ["chunked"]


def test_topk_of_over_2_23_rows(events):
    x = create_random_tensor(11_000_000, 400)
    values, indices = x.topk(3)
    assert_rows_match(values, lambda x: x.topk(3).values, x, tolerance=0)
    assert torch.equal(x.gather(1, indices), values)
    assert (events[0].op, events[0].action) == ("aten.topk", "chunked")
