"""Compiled graphs on a GPU. Most large operands are views with few rows and a huge stride."""

import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

import bigsafe

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore")
HUGE_STRIDE = 2**31 // 120 // 16 * 16  # 128 rows with this stride exceed the limit.


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with torch._inductor.config.patch(compile_threads=1):
        yield


def arange(*bounds, dtype=torch.int64):
    return torch.arange(*bounds, dtype=dtype, device="cuda")


def make_normal(*shape):
    return torch.randn(*shape, dtype=torch.float16, device="cuda")


def copy_with_stride(tensor, stride=HUGE_STRIDE):
    """Return a copy of `tensor` with a row stride of `stride`."""
    strides = (*[tensor.shape[-1]] * (tensor.dim() - 2), stride, 1)
    view = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cuda")
    return view.copy_(tensor)


def list_actions(events):
    return [(event.op, event.action) for event in events if event.op.startswith("inductor.")]


def make_large_steps():
    return arange(4) * 2_000_000_000


INT64_VALUES = {
    "as a float": lambda x: (arange(4) * 2_000_000_000).double(),
    "large start": lambda x: arange(4) + 2**40,
    "inside an address": lambda x: x[arange(1000) * 1_000_000_007 % 1000],
    "product": lambda x: (arange(64) * 9999 ^ arange(64)) * (arange(64) * 9998 ^ arange(64)),
    "shift": lambda x: arange(40) << arange(40),
    "sum": lambda x: torch.where(x[:64] < 0, arange(64), arange(64) * 30_000_000).sum(),
    "cumsum": lambda x: (arange(64) * 30_000_000).cumsum(0),
    "gathered": lambda x: (arange(1000) * 1_000_000_000)[x.long()],
    "argmax": lambda x: x.view(2, 500).argmax(1) ** 4,
    "padded": lambda x: functional.pad(arange(64) * 9999, (1, 1)) ** 2,
    "int32 hash": lambda x: (arange(64, dtype=torch.int32) * 1_000_000_007).long() % 1000,
}


def test_int64_values_are_exact():
    """One graph holds them all, to keep the test quick. Few of them share a kernel."""
    x = arange(1000).float()
    results = torch.compile(lambda x: [f(x) for f in INT64_VALUES.values()], fullgraph=True)(x)
    pairs = zip(INT64_VALUES.items(), results, strict=True)
    assert [name for (name, f), result in pairs if not torch.equal(result, f(x))] == []


def test_modes(events):
    compiled, expected = torch.compile(make_large_steps, fullgraph=True), make_large_steps()
    with bigsafe.override(mode="off"):
        unguarded = compiled()
    with bigsafe.override(mode="report"):
        assert torch.equal(compiled(), unguarded)
    with bigsafe.override(allow="inductor.*"):
        assert torch.equal(compiled(), unguarded)
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        compiled()
    assert torch.equal(compiled(), expected)
    assert [event.action for event in events] == ["reported", "raised", "rerouted"]
    assert (events[-1].value, events[-1].site.split(":")[0]) == (6_000_000_000, __file__)

    torch.compiler.reset()  # The code now comes from the cache on disk.
    assert torch.equal(compiled(), expected)
    assert events[-1].action == "rerouted"
    assert len(events) == 4
    torch.compiler.reset()
    with bigsafe.override(mode="off"):
        assert torch.equal(compiled(), unguarded)


def test_values_that_grow_need_no_recompile(events):
    def function(x, n):
        return arange(len(x)) * 100_000_000, x.long() + n + int(len(x) * 1e7)

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for size, n in ((8, 5), (1000, 2**40)):
        assert not events
        x = make_normal(size)
        torch.testing.assert_close(compiled(x, n), function(x, n), rtol=0, atol=0)
    assert set(list_actions(events)) == {("inductor.kernel", "rerouted")}
    assert counters["stats"]["unique_graphs"] == 1


def test_cuda_graphs():
    def function(x):
        return x + arange(len(x)) * 2_000_000_000

    compiled = torch.compile(function, mode="reduce-overhead", dynamic=True)
    for x in arange(16).view(4, 4):
        assert torch.equal(compiled(x.clone()), x + make_large_steps())


def test_tensor_that_grows_past_the_limit():
    compiled = torch.compile(lambda x: x[:, 1:] + x[:, :-1], dynamic=True)
    for rows in (8, 2**21 + 8):
        x = torch.randint(60, (rows, 1024), dtype=torch.int8, device="cuda")
        result = compiled(x)
        with bigsafe.override(mode="off"):
            assert torch.equal(result, x[:, 1:] + x[:, :-1])


def test_addresses_in_a_large_table():
    def function(table, rows):
        return table[rows], table[rows.clamp(0, 127)] + 1, table[127, 1] * table[0]

    table, rows = make_normal(128, 8), arange(0, 128, 9, dtype=torch.int32)
    results = torch.compile(function)(copy_with_stride(table), rows)
    torch.testing.assert_close(results, function(table, rows))


def test_random_numbers_do_not_repeat(events):
    bits = torch.compile(lambda: torch.rand(2**32 + 2**16, device="cuda") < 0.5)()
    assert 0.48 < (bits[: 2**16] == bits[2**32 :]).float().mean() < 0.52
    assert ("inductor.kernel", "rerouted") in list_actions(events)


def test_extern_call_is_guarded_by_the_dispatcher(events):
    a, b = make_normal(3, 4096), make_normal(4096, 64)
    with bigsafe.override(limit=2**31 - 2):  # overrides the evidence
        result = torch.compile(lambda a, b: (a @ b).relu())(copy_with_stride(a, 2**30 + 64), b)
    torch.testing.assert_close(result, (a @ b).relu(), rtol=1e-2, atol=0.1)
    assert "aten.mm" in {event.op for event in events}


def test_matrix_product_template(events):
    options = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "test_configs.max_mm_configs": 2,
    }
    a, b = make_normal(32, 128), make_normal(128, 32)
    result = torch.compile(torch.mm, options=options)(a, copy_with_stride(b))
    torch.testing.assert_close(result, a @ b, rtol=1e-2, atol=5e-2)
    assert list_actions(events) == [("inductor.template", "rerouted")]


def compute_attention(q, k, v, bias=0):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5 + bias
    return (scores.softmax(-1) @ v.float()).half()


def test_flex_attention_with_a_huge_key_stride(events):
    q, k, v, gradient = make_normal(4, 1, 1, 128, 64)
    inputs = [t.requires_grad_() for t in (q.clone(), copy_with_stride(k), v.clone())]
    contiguous = [t.clone().requires_grad_() for t in (q, k, v)]
    results = torch.compile(flex_attention)(*inputs), compute_attention(*contiguous)
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(
        torch.autograd.grad(results[0], inputs, gradient),
        torch.autograd.grad(results[1], contiguous, gradient),
        rtol=2e-2,
        atol=2e-2,
    )
    assert list_actions(events) == [("inductor.template", "rerouted")] * 2


def test_flex_decoding_with_a_huge_key_stride(events):
    q, (k, v) = make_normal(1, 1, 2, 64), make_normal(2, 1, 1, 128, 64)
    result = torch.compile(flex_attention)(q, copy_with_stride(k), v)
    torch.testing.assert_close(result, compute_attention(q, k, v), rtol=1e-2, atol=1e-2)
    assert list_actions(events) == [("inductor.template", "rerouted")]


def test_flex_attention_with_a_large_bias_and_position_products(events):
    def score_mod(score, batch, head, row, column):
        return score + large_bias[row, column] + row * column * 1_000_003 % 7

    (q, k, v), bias, positions = make_normal(3, 1, 1, 128, 64), make_normal(128, 128), arange(128)
    large_bias = copy_with_stride(bias)
    result = torch.compile(flex_attention)(q, k, v, score_mod)
    expected = compute_attention(
        q, k, v, bias.float() + positions[:, None] * positions * 1_000_003 % 7
    )
    torch.testing.assert_close(result, expected, rtol=1e-2, atol=1e-2)
    assert list_actions(events) == [("inductor.template", "rerouted")]


@triton.jit
def scale_rows(source, target, stride, factor, unused, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tl.store(target + row * BLOCK + columns, tl.load(source + row * stride + columns) * factor)


@pytest.mark.parametrize("tuned", [False, True])
def test_large_launch_of_a_users_kernel_goes_through_tritons_launcher(tuned):
    configs = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2)]
    kernel = triton.autotune(configs, key=[])(scale_rows) if tuned else scale_rows
    block = {} if tuned else {"BLOCK": 64}

    def function(x):
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        kernel[(len(x),)](x, y, x.stride(0), 2, None, **block)
        return y

    def record_launch(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "JITFunction.run":
            launches.append(frame.f_locals["self"].__name__)

    x = make_normal(128, 64)
    for operand in (x, copy_with_stride(x)):
        for _ in ("compiled", "cached"):
            torch.compiler.reset()
            compiled, launches = torch.compile(function, fullgraph=True, dynamic=False), []
            assert torch.equal(compiled(operand), x * 2)
            sys.setprofile(record_launch)
            try:
                compiled(operand)
            finally:
                sys.setprofile(None)
            assert set(launches) == (set() if operand is x else {"scale_rows"})


@pytest.mark.parametrize("dynamic", [False, True])
def test_graph_within_the_limit_is_unchanged(dynamic, events):
    def function(x, tokens):
        y = functional.layer_norm(x[tokens] + arange(x.shape[1]), x.shape[1:])
        return functional.pad(torch.cat([y, y.flip(0)]).tril(), (1, 1)).softmax(1)

    def extract_kernels(code):
        return [part.partition("'''")[0] for part in code.split("@triton.jit")[1:]]

    x, tokens, outcomes = make_normal(50, 48), arange(0, 50, 3), []
    for mode in ("off", "repair"):
        torch.compiler.reset()
        with bigsafe.override(mode=mode):
            result, (code,) = run_and_get_code(torch.compile(function, dynamic=dynamic), x, tokens)
        assert "bigsafe_shims" not in code
        outcomes.append((result, extract_kernels(code)))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0])  # Each is autotuned separately.
    assert outcomes[0][1] == outcomes[1][1] != []
    assert events == []
