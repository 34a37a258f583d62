from functools import partial

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bigsafe
from bigsafe import policy, settings
from bigsafe.settings import Settings
from bigsafe_shims.torch import op_classification, overloads
from bigsafe_shims.torch.describe import describe_call, describe_tensor, list_tensors
from bigsafe_shims.torch.fast_path import generic_bounds
from bigsafe_shims.torch.repairs.request import Request
from bigsafe_shims.torch.rules import RULES, attention
from tests.support.torch_samples import LAYOUTS, SAMPLES, assert_same, make_tensors

# Reached only on a GPU, shape-inferred but never split, or run by tests of their own.
NO_SAMPLE = {
    *(name for name in attention.FORWARD_OPS + attention.BACKWARD_OPS if "for_cpu" not in name),
    *(name for name in RULES if name.startswith(("cudnn", "miopen", "_fused_"))),
    *(
        "_int_mm",
        "_scaled_mm",
        "_chunk_cat",
        "_grouped_mm",
        "split_with_sizes_copy",
        "linalg_eigvals",
    ),
    *("native_dropout", "multinomial", "poisson", "_standard_gamma", "_sample_dirichlet"),
    *("bernoulli", "exponential", "range"),
    "_amp_foreach_non_finite_check_and_unscale",
}


@pytest.mark.parametrize("name", SAMPLES)
@hypothesis.settings(max_examples=10)
@given(
    sizes=st.tuples(*[st.integers(1, 9)] * 3),
    limit=st.integers(40, 200),
    layout=st.sampled_from(LAYOUTS),
)
def test_repair_matches_and_no_chunk_exceeds_the_limit(name, sizes, limit, layout):
    function, shapes = SAMPLES[name]
    shapes = shapes(*sizes)
    expected = function(*make_tensors(shapes, layout))
    run_kernel = Request.run_kernel

    def run_checked_kernel(request, arguments, overload=None):
        results = run_kernel(request, arguments, overload)
        # Dry runs and tiled repairs are bounded by the real limits instead.
        if settings.get_settings().mode != "off":
            for tensor in list_tensors((arguments, results)):
                assert max(tensor.numel(), describe_tensor("", tensor).span) <= limit
        return results

    with pytest.MonkeyPatch.context() as patch, bigsafe.override(limit=limit):
        patch.setattr(Request, "run_kernel", run_checked_kernel)
        actual = function(*make_tensors(shapes, layout))
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in SAMPLES if "large" not in name])
def test_repeated_repair_is_the_same(name):
    function, shapes = SAMPLES[name]
    with bigsafe.override(limit=300):
        first, second = (function(*make_tensors(shapes(7, 6, 5), "contiguous")) for _ in range(2))
    assert_same(second, first, rtol=0, atol=0)


@pytest.mark.parametrize(("row", "weighted"), [((2, 2), True), ((4,), False)])
def test_norm_backward_chunks_have_too_few_rows_to_write_out_of_bounds(row, weighted, monkeypatch):
    x, dy = torch.randn(2, 2, 150_000, *row, dtype=torch.float64)
    bias = torch.zeros(row, dtype=x.dtype, requires_grad=True)
    y = torch.layer_norm(x, row, bias + 1 if weighted else None, bias)
    expected = torch.autograd.grad(y, bias, dy, retain_graph=True)
    row_counts = []
    run_kernel = Request.run_kernel

    def run_checked_kernel(request, arguments, overload=None):
        row_counts.append(arguments["input"].numel() // 4)
        return run_kernel(request, arguments, overload)

    monkeypatch.setattr(Request, "run_kernel", run_checked_kernel)
    with bigsafe.override(limit=2**20):
        torch.testing.assert_close(torch.autograd.grad(y, bias, dy), expected)
    assert max(row_counts) == 2**16


def test_every_rule_has_a_sample_that_it_repairs(events):
    with bigsafe.override(limit=400):
        for function, shapes in SAMPLES.values():
            function(*make_tensors(shapes(9, 9, 5), "contiguous"))
    installed = RULES.keys() & op_classification.group_by_family().keys()
    assert installed - {event.op.removeprefix("aten.") for event in events} <= NO_SAMPLE
    assert {event.action for event in events} == {"chunked"}


@pytest.mark.parametrize("name", SAMPLES)
def test_call_within_the_limits_is_bit_identical(name, events):
    function, shapes = SAMPLES[name]
    with bigsafe.override(mode="off"):
        expected = function(*make_tensors(shapes(4, 5, 6), "strided"))
    assert_same(function(*make_tensors(shapes(4, 5, 6), "strided")), expected, rtol=0, atol=0)
    assert events == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_split_sum_is_not_rounded_between_chunks(dtype):
    x = torch.tensor([[30000.0] * 8 + [1.0] * 8 + [-30000.0] * 8], dtype=dtype)
    with bigsafe.override(limit=8):
        result = x @ torch.ones(24, 1, dtype=dtype)
    assert (result.dtype, result.item()) == (dtype, 8)


def test_beta_of_zero_ignores_nan():
    with bigsafe.override(limit=16):
        result = torch.full((6, 6), torch.nan).addmm_(torch.ones(6, 40), torch.ones(40, 6), beta=0)
    assert (result == 40).all()


def test_product_over_an_empty_axis_is_zero():
    with bigsafe.override(limit=16):
        assert torch.equal(torch.ones(9, 0) @ torch.ones(0, 9), torch.zeros(9, 9))


def test_interleaved_operands_are_written_only_where_they_should_be():
    buffer = torch.randn(6, 50)
    expected, weight = buffer.clone(), torch.randn(30, 7)
    expected[:, 35:42] = buffer[:, :30] @ weight
    out = buffer[:, 35:42]
    with bigsafe.override(limit=40):
        assert torch.mm(buffer[:, :30], weight, out=out) is out
    torch.testing.assert_close(buffer, expected)


def test_real_stride_in_an_output():
    values = torch.empty_strided((2,), (2**32,), dtype=torch.uint8)
    indices = torch.empty(2, dtype=torch.int64)
    torch.cummin(torch.tensor([5, 3], dtype=torch.uint8), 0, out=(values, indices))
    assert (values.tolist(), indices.tolist()) == ([5, 3], [0, 1])


def test_row_of_minus_infinity_gives_nan():
    x = torch.zeros(9, 4)
    x[8] = -torch.inf
    with bigsafe.override(limit=8):
        assert x.softmax(1).isnan().all(1).tolist() == [False] * 8 + [True]


def test_statistics_that_match_no_rows_are_not_sliced():
    x, flat = torch.randn(8, 8), torch.ones(8)
    with bigsafe.override(limit=16), pytest.raises(bigsafe.IndexOverflowError):
        torch.ops.aten.native_layer_norm_backward(x, x, [8], flat, flat, None, None, [True] * 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("side", "actions"), [(181, []), (182, ["rerouted"])])
def test_grid_sample_past_a_16_bit_offset(dtype, side, actions, events):
    image = torch.zeros(1, 1, side, side, dtype=dtype)
    image[..., -1, -1] = 1
    grid = torch.ones(1, 1, 1, 2, dtype=dtype)
    result = torch.nn.functional.grid_sample(image, grid, "bilinear", "border", True)
    assert (result.item(), result.dtype) == (1, dtype)
    assert [event.action for event in events] == actions


def test_long_scan_keeps_nan_and_the_last_of_equal_values():
    x = torch.tensor([1, 3, 3, 2, 3, 0, torch.nan, 9, 9])
    with bigsafe.override(limit=4):
        actual = tuple(x.cummax(0))
    torch.testing.assert_close(actual, tuple(x.cummax(0)), equal_nan=True)


def test_long_softmax_with_tiles_of_minus_infinity():
    x = torch.full((2, 40), -torch.inf)
    x[0, -2:] = 5
    with bigsafe.override(limit=8):
        actual = x.softmax(1)
    torch.testing.assert_close(actual, x.softmax(1), equal_nan=True)


@pytest.mark.parametrize(
    ("sample_op", "mean"),
    [
        (lambda x: torch.native_dropout(x, 0.25, True)[1], 0.75),
        (lambda x: torch.multinomial(x, 30, replacement=True), 19.5),
        (torch.poisson, 3),
        (lambda x: x.bernoulli_(0.3), 0.3),
        (lambda x: torch.bernoulli(x / 4), 0.75),
        (lambda x: x.T.exponential_(2).T, 0.5),
        (torch._standard_gamma, 3),
        (lambda x: torch._sample_dirichlet(x)[:, 0], 1 / 40),
    ],
)
def test_random_op_keeps_its_distribution(sample_op, mean, events):
    torch.manual_seed(0)
    with bigsafe.override(limit=2000):
        samples = sample_op(torch.full((2000, 40), 3.0)).float()
    assert samples.mean().item() == pytest.approx(mean, rel=0.08)
    assert not torch.equal(samples[:32], samples[32:64])
    assert [event.action for event in events] == ["chunked"]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "SGD"])
def test_fused_optimizer_step(name, events):
    def run_steps():
        weights = [t.requires_grad_() for t in make_tensors([(9, 8, 7), (3,), (20, 9)], "reversed")]
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, fused=True)
        for _ in range(3):
            sum(weight.sin().sum() for weight in weights).backward()
            optimizer.step()
        return weights

    with bigsafe.override(limit=100):
        repaired = run_steps()
    torch.testing.assert_close(repaired, run_steps())
    assert len(events) == 3


def test_any_op_is_repaired_if_only_a_stride_is_too_large(events):
    x = torch.empty_strided((3,), (2**31,), dtype=torch.uint8).copy_(torch.tensor([7, 2, 7]))
    assert x.unique().tolist() == [2, 7]
    assert [(event.op, event.action) for event in events] == [("aten._unique2", "chunked")]


def test_large_output_of_small_inputs_is_refused_before_the_run():
    with pytest.raises(bigsafe.IndexOverflowError, match="'output'"):
        torch.nonzero_static(torch.ones(4, 4), size=2**40)


def test_data_dependent_output_is_checked_after_the_run():
    counts = torch.tensor([90, 90])
    with bigsafe.override(limit=100):
        assert len(torch.repeat_interleave(counts // 2)) == 90
        with pytest.raises(bigsafe.IndexOverflowError, match="180"):
            torch.repeat_interleave(counts)


def test_sort_into_its_own_input():
    x, indices = make_tensors([(500,)], "contiguous")[0], torch.empty(0, dtype=torch.int64)
    expected = tuple(x.sort())
    with bigsafe.override(limit=50):
        torch.sort(x, out=(x, indices))
    torch.testing.assert_close((x, indices), expected)


def test_rows_of_a_table_past_the_real_limit(events):
    """Only the pages that are touched take memory."""
    table, rows = torch.empty(2**26 + 8, 64, dtype=torch.uint8), torch.tensor([2**26 + 3, 5])
    with bigsafe.override(limit=2**31 - 2):
        table.index_fill_(0, rows, 3).index_add_(0, rows[:1], torch.full((1, 64), 2).byte())
        table.index_put_((rows[[0, 0]],), torch.tensor(1).byte(), accumulate=True)
        assert table.index_select(0, rows)[:, -1].tolist() == [7, 3]
    assert table[2**26 + 3].tolist() == [7] * 64
    assert len(events) == 4


def test_bilinear_from_a_height_past_the_real_limit():
    x = torch.empty(1, 1, 2**32, 1, dtype=torch.bfloat16)
    x[0, 0, [0, 2**30 - 1, 2**30, -(2**30) - 1, -(2**30), -1], 0] = torch.arange(6.0).bfloat16()
    resize = partial(torch.nn.functional.interpolate, x, (2, 1), mode="bilinear")
    assert resize().flatten().tolist() == [1.5, 3.5]
    assert resize(align_corners=True).flatten().tolist() == [0, 5]


@pytest.mark.parametrize(
    ("row_count", "row", "weighted", "flagged"),
    [
        (65_537, (2, 512), True, True),
        (65_537, (1024,), False, True),
        (65_536, (2, 512), True, False),
        (65_537, (1024,), True, False),
        (65_537, (2, 4096), True, False),
    ],
)
def test_norm_backward_of_many_short_rows_is_flagged_on_cuda(row_count, row, weighted, flagged):
    x, bias = (
        torch.empty(shape, dtype=torch.half, device="meta") for shape in ((row_count, *row), row)
    )
    mean = torch.empty(row_count, *[1] * len(row), device="meta")
    overload = overloads.get_overload("native_layer_norm_backward")
    positional = (
        x,
        x,
        list(row),
        mean,
        mean,
        bias if weighted else None,
        bias,
        [True, weighted, True],
    )
    arguments = overload.bind(positional, {})
    call = describe_call(overload, arguments, torch.device("cuda")).call
    assert bool(policy.find_hazards([call], Settings())) == flagged
    assert not (flagged and generic_bounds.is_surely_small(overload, arguments, Settings().limit))
