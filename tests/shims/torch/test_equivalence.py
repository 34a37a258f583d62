"""A repair equals torch's own op: values, strides, conjugate bit and side outputs."""

from functools import partial

import pytest
import torch
from torch import linalg
from torch.nn import functional

import bigsafe
from bigsafe_shims.torch.repairs.resampling import interpolation_weights
from tests.support.torch_samples import as_tuple, assert_same, make_tensors, with_gradients

aten = torch.ops.aten


@pytest.fixture
def run_repaired(events):
    """Check that `function` is repaired under `limit` to its unguarded result, and return it."""

    def run(function, limit):
        with bigsafe.override(mode="off"):
            expected = as_tuple(function())
        with bigsafe.override(limit=limit):
            actual = as_tuple(function())
        assert events
        assert_same(tuple(actual), tuple(expected), rtol=1e-4, atol=1e-4)
        assert [t.is_conj() for t in actual] == [t.is_conj() for t in expected]
        return actual

    return run


def make_matrices(*shape, dtype=torch.float32):
    """Return well-conditioned matrices that are not symmetric."""
    values = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return values + 4 * torch.eye(*shape[-2:])


def copy_with_large_stride(matrices):
    """Only the pages that are touched take memory."""
    strides = (2**30, *matrices.stride()[1:])
    return torch.empty_strided(matrices.shape, strides, dtype=matrices.dtype).copy_(matrices)


FACTORING_OPS = {
    "det": linalg.det,
    "slogdet": lambda a: linalg.slogdet(a).logabsdet,
    "solve": lambda a: linalg.solve(a, torch.arange(4.0)),
}


@pytest.mark.parametrize("name", FACTORING_OPS)
def test_gradient_with_a_large_batch_stride_is_not_transposed(name, events):
    a, function = make_matrices(3, 4, 4), with_gradients(FACTORING_OPS[name])
    torch.testing.assert_close(function(copy_with_large_stride(a)), function(a))
    assert events


@pytest.mark.parametrize("name", FACTORING_OPS)
@pytest.mark.parametrize("layout", ["contiguous", "reversed", "strided"])
def test_gradient_of_chunked_matrices(name, layout, run_repaired):
    a = make_tensors([(5, 4, 4)], layout)[0].copy_(make_matrices(5, 4, 4))
    run_repaired(partial(with_gradients(FACTORING_OPS[name]), a), 16)


def test_gradient_of_solve_on_a_contiguous_copy(run_repaired):
    """With a broadcast batch the call fits no rule, so all of `A` is copied."""
    a = torch.empty_strided((3, 4, 4), (5000, 4, 1)).copy_(make_matrices(3, 4, 4))
    run_repaired(partial(with_gradients(linalg.solve), a, make_matrices(2, 1, 4, 2)), 4096)


@pytest.mark.parametrize("uses_lu", [False, True])
def test_complex_solve_from_the_right_is_not_conjugated(uses_lu, events):
    a, b = (make_matrices(2, rows, 4, dtype=torch.complex64) for rows in (4, 2))
    strided = torch.empty_strided(b.shape, (2**29, 4, 1), dtype=b.dtype).copy_(b)
    solve = partial(linalg.lu_solve, *linalg.lu_factor(a)) if uses_lu else partial(linalg.solve, a)
    with bigsafe.override(limit=2**29):
        x = solve(strided, left=False)
    torch.testing.assert_close(x @ a, b)
    assert (x.is_conj(), len(events)) == (solve(b, left=False).is_conj(), 1)


@pytest.mark.parametrize("shape", [(0,), (6, 2, 4), (4, 2, 6)])
def test_complex_solve_from_the_right_into_out(shape, run_repaired):
    a, b = (make_matrices(6, rows, 4, dtype=torch.complex64) for rows in (4, 2))
    factors = linalg.lu_factor(a)

    def solve():
        out = b.new_empty(shape)
        out = out.permute(2, 1, 0) if shape[0] == 4 else out
        return linalg.lu_solve(*factors, b, left=False, out=out)

    torch.testing.assert_close(run_repaired(solve, 32)[0] @ a, b)


def test_batched_product_into_a_conjugate_out(run_repaired):
    a = make_matrices(2, 30, 30, dtype=torch.complex64)
    (result,) = run_repaired(lambda: torch.bmm(a, a, out=torch.zeros_like(a).conj()), 600)
    torch.testing.assert_close(result, a @ a, rtol=1e-4, atol=1e-4)


def make_outs(*dtypes):
    return tuple(torch.empty(0, dtype=dtype) for dtype in dtypes)


EMPTY_OUT_CALLS = {
    "nonzero": lambda a: torch.nonzero(a, out=make_outs(torch.int64)[0]),
    "qr": lambda a: linalg.qr(a, out=make_outs(a.dtype, a.dtype)),
    "lu_factor": lambda a: linalg.lu_factor(a, out=make_outs(a.dtype, torch.int32)),
    "solve": lambda a: linalg.solve(a, a.mT, out=a.new_empty(0)),
    "sort": lambda a: torch.sort(a.mT, out=make_outs(a.dtype, torch.int64)),
}


@pytest.mark.parametrize("name", EMPTY_OUT_CALLS)
def test_empty_out_gets_the_strides_that_torch_gives(name, run_repaired):
    results = run_repaired(partial(EMPTY_OUT_CALLS[name], make_matrices(6, 4, 4)), 40)
    assert not results[0].is_contiguous()


def test_geqrf_into_an_empty_and_a_strided_out(run_repaired):
    a = make_matrices(6, 4, 4)
    factors, _ = run_repaired(lambda: torch.geqrf(a, out=(a.new_empty(0), a.new_empty(4, 6).T)), 40)
    assert factors.is_contiguous()


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:index_reduce")
@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.complex32, lambda x: x.index_add(0, torch.tensor([0, 0]), x[2:4])),
        pytest.param(
            torch.uint16,
            lambda x: x.index_reduce(0, torch.tensor([2, 2]), x[:2], "amin"),
            marks=pytest.mark.skipif(torch.__version__ < "2.16", reason="no uint16 minimum kernel"),
        ),
        (torch.uint16, lambda x: x.flatten().sort(descending=True).values),
    ],
)
def test_dtype_that_scatter_lacks(dtype, function, events):
    x = torch.arange(60.0).view(5, 12).to(dtype)
    with bigsafe.override(limit=27):
        result = function(x)
    assert torch.equal(result.cfloat(), function(x).cfloat())
    assert len(events) == 1


def test_integer_product_into_out(run_repaired):
    a = torch.empty_strided((19, 32), (5000, 1), dtype=torch.int8).fill_(2)
    b = torch.ones(32, 4, dtype=torch.int8)
    (result,) = run_repaired(lambda: torch._int_mm(a, b, out=torch.empty(19, 4).int()), 4096)
    assert (result == 64).all()


def test_nearest_exact_applies_a_scale_that_keeps_the_length():
    with bigsafe.override(limit=16):
        x = torch.arange(19.0).view(1, 1, 19)
        result = functional.interpolate(x, scale_factor=1.03, mode="nearest-exact")
    assert result[0, 0, -3:].tolist() == [16, 16, 17]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("scale", [1.03, 2.04])
@pytest.mark.parametrize(
    ("shape", "layout", "limit"),
    [
        ((1, 1, 19), "contiguous", 16),
        ((1, 1, 19, 7), "contiguous", 64),
        ((1, 1, 19, 120), "contiguous", 2000),
        ((1, 1, 19, 3, 7), "contiguous", 200),
        ((1, 4, 19, 3, 7), "channels last", 200),
        ((2, 4, 19, 3, 7), "channels last", 3000),
    ],
)
def test_nearest_reads_the_elements_that_its_kernel_reads(
    mode, scale, shape, layout, limit, run_repaired
):
    resize = with_gradients(partial(functional.interpolate, scale_factor=scale, mode=mode))
    run_repaired(partial(resize, *make_tensors([shape], layout)), limit)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("upsample_nearest1d_backward", [0, 0, 1, 2, 2, 3]),
        ("_upsample_nearest_exact1d_backward", [0, 1, 1, 2, 3, 3]),
    ],
)
def test_cuda_nearest_backward_sums_ranges_of_outputs(family, expected):
    axis = interpolation_weights.Axis(family, {"scales": 1.5}, 0, [(4, 6)], torch.empty(0))
    assert interpolation_weights.locate_nearest_cuda_backward(axis).tolist() == expected


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "bicubic", "scale_factor": 1.03},
        {"mode": "bilinear", "scale_factor": (1.1, 0.5), "antialias": True},
    ],
)
def test_weighted_interpolation_of_an_axis_that_keeps_its_length(options, run_repaired):
    resize = with_gradients(partial(functional.interpolate, **options))
    run_repaired(partial(resize, *make_tensors([(1, 1, 7, 8)], "contiguous")), 30)


@pytest.mark.parametrize("length", [21, 42])
def test_linear_interpolation_multiplies_infinity_by_a_zero_weight(length, run_repaired):
    x = torch.ones(1, 1, 21).index_fill_(2, torch.tensor([1]), torch.inf)
    (result,) = run_repaired(partial(functional.interpolate, x, length, mode="linear"), 16)
    assert result.isnan().any()


def test_antialiasing_to_width_one():
    (x,) = make_tensors([(2, 3, 19, 1)], "channels last")
    resize = partial(functional.interpolate, size=(24, 1), mode="bicubic", antialias=True)
    with bigsafe.override(limit=43):
        result = resize(x)
    # torch 2.11 is correct for two equal columns, but not for every layout of one.
    expected = resize(x.expand(-1, -1, -1, 2), size=(24, 2))[..., :1]
    torch.testing.assert_close(result, expected)


def test_uint8_image_of_width_one_is_correct_or_refused():
    x = torch.arange(336).remainder(97).to(torch.uint8).view(2, 6, 7, 4)
    resize = partial(functional.interpolate, x, (9, 1), mode="bicubic", antialias=True)
    expected = resize()
    with bigsafe.override(limit=60):
        if torch.__version__ >= "2.16":
            assert torch.equal(resize(), expected)
        else:
            with pytest.raises(bigsafe.IndexOverflowError):
                resize()


def test_integer_average_with_a_divisor():
    with bigsafe.override(limit=69):
        result = functional.avg_pool2d(7 * torch.arange(208).view(1, 16, 13), 1, divisor_override=3)
    assert result[0, -1, -1] == 483


@pytest.mark.parametrize("divisor", [None, 3, -2])
def test_integer_average_is_exact_and_truncates(divisor, events):
    x = (torch.arange(208).view(1, 16, 13) - 104) * (2**50 + 7)
    pool = partial(functional.avg_pool2d, x, 3, 2, 1, True, False, divisor)
    with bigsafe.override(limit=69):
        result = pool()
    assert torch.equal(result, pool())
    assert len(events) == 1


@pytest.mark.parametrize(
    "pool",
    [
        partial(functional.max_pool2d, kernel_size=4),
        partial(functional.adaptive_max_pool2d, output_size=2),
    ],
)
def test_max_pool_returns_the_index_of_the_last_nan(pool, run_repaired):
    x = torch.zeros(1, 8, 8)
    x[0, 0, :2] = torch.nan
    assert run_repaired(partial(pool, x, return_indices=True), 32)[1][0, 0, 0] == 1


def test_eval_batch_norm_gradient_does_not_read_the_input(run_repaired):
    (x,) = make_tensors([(40, 2, 9, 9)], "contiguous")
    x[3, 1, 4, 4] = -torch.inf
    normalize = with_gradients(lambda x: functional.batch_norm(x, torch.zeros(2), torch.ones(2)))
    assert run_repaired(partial(normalize, x), 4096)[1].isfinite().all()


def test_nll_loss_multiplies_infinity_by_a_zero_class_weight(run_repaired):
    x, weight = torch.full((9, 2), -torch.inf), torch.tensor([0.0, 1])
    loss = partial(functional.nll_loss, x, torch.arange(9) % 2, weight, reduction="none")
    assert run_repaired(loss, 8)[0][::2].isnan().all()


@pytest.mark.parametrize("p", [1, 2])
def test_pdist_gradient(p, run_repaired):
    (x,) = make_tensors([(100, 3)], "contiguous")
    x[0, 0] = torch.inf if p == 1 else 0
    _, gradient = run_repaired(partial(with_gradients(partial(torch.pdist, p=p)), x), 4096)
    assert gradient.isfinite().all()


def test_pdist_of_infinite_order_propagates_nan(run_repaired):
    (x,) = make_tensors([(10, 4)], "contiguous")
    x[0, 1] = torch.nan
    assert run_repaired(partial(torch.pdist, x, torch.inf), 20)[0][:9].isnan().all()


def test_cdist_gradient_against_no_points():
    x, no_points = torch.ones(2, 9, 4), torch.ones(3, 2, 0, 4)
    gradient = torch.ones(3, 2, 9, 0)
    with bigsafe.override(limit=43):
        result = aten._cdist_backward(gradient, x, no_points, 3, gradient)
    assert torch.equal(result, torch.zeros_like(x))


@pytest.mark.parametrize("padding_mode", ["border", "reflection"])
@pytest.mark.parametrize("shape", [(1, 1, 6, 7), (1, 1, 1, 6, 7)])
def test_grid_sample_at_non_finite_coordinates(shape, padding_mode, run_repaired):
    (x,), rank = make_tensors([shape], "contiguous"), len(shape) - 2
    grid = torch.tensor([torch.nan, torch.inf, -torch.inf]).view(*[1] * rank, 3, 1)
    sample = partial(functional.grid_sample, padding_mode=padding_mode, align_corners=False)
    run_repaired(partial(sample, x, grid.repeat(*[1] * (rank + 1), rank)), 20)


@pytest.mark.parametrize("mode", [0, 1])
def test_grid_gradient_skips_points_outside_the_volume(mode, run_repaired):
    (x,), grid = make_tensors([(1, 1, 3, 4, 5)], "contiguous"), torch.full((1, 1, 1, 2, 3), 9.0)
    gradient = torch.full((1, 1, 1, 1, 2), torch.inf)
    backward = partial(aten.grid_sampler_3d_backward, gradient, x, grid, mode, 0, True, [True] * 2)
    assert not run_repaired(backward, 20)[1].any()


@pytest.mark.parametrize("limit", [100, 296])
def test_embedding_bag_side_outputs_for_a_column_major_table(limit, run_repaired):
    (table,), indices = make_tensors([(23, 13)], "reversed"), torch.arange(7)
    offset2bag = run_repaired(partial(torch.embedding_bag, table, indices, indices[::3]), limit)[1]
    assert offset2bag.tolist() == [0, 0, 0, 1, 1, 1, 2]


def test_embedding_bag_of_an_empty_table(run_repaired):
    indices, offsets = torch.zeros(0).long(), torch.zeros(4).long()
    (result,) = run_repaired(
        partial(functional.embedding_bag, indices, torch.ones(0, 11), offsets), 13
    )
    assert not result.any()


def test_half_convolution_backward_without_the_weight_gradient():
    gradient, x, weight = make_tensors(
        [(2, 2, 3, 1), (2, 6, 8, 3), (2, 3, 3, 2)], "contiguous", torch.float16
    )
    options = [2], [2, 2], [0, 0], [1, 2], False, [0, 0], 2, [True, False, True]
    with bigsafe.override(limit=230):
        actual = aten.convolution_backward(gradient, x, weight, *options)
    expected = aten.convolution_backward(gradient, x, weight, *options)
    torch.testing.assert_close(actual[::2], expected[::2], rtol=0.01, atol=0.01)


LAYOUT_CALLS = {
    "fft": ((6, 4, 7), "reversed", 10, partial(torch.fft.fft, dim=1)),
    "group_norm": ((4, 9), "reversed", 16, with_gradients(lambda x: functional.group_norm(x, 3))),
    "conv3d": (
        (2, 4, 2, 4, 4),
        "channels last",
        76,
        lambda x: functional.conv3d(x, torch.ones(4, 2, 2, 1, 1), padding=1, groups=2),
    ),
    "conv2d to one row": (
        (1, 2, 3, 40),
        "channels last",
        60,
        with_gradients(lambda x: functional.conv2d(x, torch.ones(2, 2, 3, 1))),
    ),
}


@pytest.mark.parametrize("name", LAYOUT_CALLS)
def test_output_strides_do_not_depend_on_the_chunk_size(name, run_repaired):
    shape, layout, limit, function = LAYOUT_CALLS[name]
    run_repaired(partial(function, *make_tensors([shape], layout)), limit)


def test_output_keeps_the_layout_of_an_input_whose_length_one_axis_has_stride_0(run_repaired):
    x = torch.ones(60).as_strided((2, 2, 1, 15), (30, 1, 0, 2))
    y, mask = run_repaired(partial(torch.native_dropout, x, 0.25, False), 7)
    assert [(t.stride(1), t.stride(3)) for t in (y, mask)] == [(1, 2), (1, 2)]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_float64_coordinate_just_below_an_integer_is_rounded_up(mode, run_repaired):
    x = torch.eye(16, dtype=torch.float64)[None, :, None]  # 15 / 11 * 11 is less than 15.
    resize = partial(functional.interpolate, x, (1, 12), mode=mode, align_corners=True)
    (y,) = run_repaired(resize, 14)
    assert y[0, -2:, 0, -1].tolist() == resize()[0, -2:, 0, -1].tolist() == [0, 1]


def test_chunk_with_a_length_one_batch_axis_gets_contiguous_strides(run_repaired):
    factors, pivots = linalg.lu_factor(make_matrices(2, 3, 1, 4, 4).roll(1, -2))
    pivots = torch.empty_strided(pivots.shape, (100, 4, 1, 1), dtype=pivots.dtype).copy_(pivots)
    run_repaired(partial(linalg.lu_solve, factors, pivots, make_matrices(2, 3, 1, 4, 4)), 48)


@pytest.mark.filterwarnings("ignore:Use of index")
@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.index_put_((torch.tensor([1]),), torch.ones(()), accumulate=True),
        lambda x: x.index_fill_(0, torch.tensor([1]), 2),
    ],
)
def test_in_place_write_to_an_expanded_tensor_is_refused(update):
    with bigsafe.override(limit=50), pytest.raises(bigsafe.IndexOverflowError):
        update(torch.zeros(20, 1).expand(20, 5))
