"""CuPy's own routines: at real size, and under a lowered limit against the unguarded result."""

import pickle

import numpy as np
import pytest

import bigsafe
from bigsafe.planning.calls import parse_release

cupy = pytest.importorskip("cupy")
pytest.importorskip("cupy.cublas")


@pytest.fixture(autouse=True)
def empty_pool():
    yield
    cupy.get_default_memory_pool().free_all_blocks()


def make_integers(*shape, dtype="int8"):
    """Return small integers with a prime period, so that a wrapped index reads another value."""
    period = cupy.asarray(np.random.default_rng(len(shape)).integers(-2, 3, 2039).astype(dtype))
    return cupy.tile(period, -(-int(np.prod(shape)) // 2039))[: np.prod(shape)].reshape(shape)


def list_actions(events):
    return [(event.op, event.action) for event in events]


def test_one_long_sum(events):
    a, b = cupy.zeros((2, 2**32 + 8), "float16"), cupy.ones((2**32 + 8, 1), "float16")
    a[:, [3, 2**31 + 1, -1]] = cupy.array([[1, 2, 4], [8, 16, 32]])
    with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
        a @ b
    assert (a @ b).tolist() == [[7], [56]]
    a, b = a.astype("int8"), b.astype("int8")
    assert a.dot(b).tolist() == [[7], [56]]
    assert [event.action for event in events] == ["raised", "chunked", "rerouted"]


def test_scan_of_long_rows(events):
    x = make_integers(29, 150_039_552)
    y = x.cumsum(axis=1, dtype="int32")
    for row, result in zip(x, y, strict=True):
        assert cupy.array_equal(result, row.cumsum(dtype="int32"))
    assert list_actions(events) == [("cupy.cumsum", "chunked")]


def test_integer_sum_of_20_million_terms(events):
    x = make_integers(20_000_000, 2, dtype="int32")
    assert cupy.array_equal(x.T @ x, (x[:, :, None] * x[:, None]).sum(0))
    assert list_actions(events) == [("cupy.matmul", "rerouted")]


@pytest.mark.parametrize(
    "concatenate",
    [cupy.stack, cupy.concatenate, cupy.array, lambda views: cupy.asarray([views] * 2)],
)
def test_concatenating_columns_of_a_wide_array(concatenate, events):
    wide = cupy.empty((3, 2**29 + 8), "float32")
    wide[:, :9] = values = make_integers(3, 9)
    assert cupy.array_equal(concatenate(list(wide[:, :9].T)), concatenate(list(values.T)))
    assert list_actions(events) == [("cupy.concatenate", "chunked")]


def test_diagonal_near_the_limit():
    assert cupy.tril(cupy.ones((3, 3)), 2**31 - 1).all()


@pytest.mark.parametrize(("m", "n"), [(50_000, 50_000), (10_000_000, 3)])
def test_integer_product(m, n, events):
    a, b = make_integers(m, 2), make_integers(2, n)
    assert cupy.array_equal(a @ b, a[:, :1] * b[0] + a[:, 1:] * b[1])
    assert list_actions(events) == [("cupy.matmul", "rerouted")]


def test_indexing_a_small_table_many_times(events):
    table, indices = make_integers(2, 64, 64), make_integers(34_900_000, dtype="int64")
    for plane, result in zip(table, table[:, indices], strict=True):
        assert cupy.array_equal(result, plane[indices])
    assert list_actions(events) == [("cupy.take", "rerouted")]


def test_routines_along_one_long_axis(events):
    bits = cupy.zeros(2**31 + 64, "int8")
    bits[-40:] = 1
    assert cupy.packbits(bits)[-6:].tolist() == [0] + [255] * 5
    assert cupy.quantile(bits, [0.5, 1], method="lower").tolist() == [0, 1]
    assert cupy.tri(len(bits), 1, -(2**31), bool).sum() == 64
    with pytest.raises(bigsafe.IndexOverflowError, match="no repair"):
        cupy.nanmedian(bits.astype("float16"))
    assert [event.action for event in events] == ["chunked", "rerouted", "chunked", "raised"]


@pytest.mark.skipif(parse_release(cupy.__version__) < (14, 3), reason="needs CuPy 14.3's methods")
def test_quantile_method_holds_past_the_limit(events):
    rows = cupy.broadcast_to(cupy.arange(0, 80, 10, dtype="int8"), (2**28 + 1, 8))
    actual = cupy.quantile(rows, 0.25, axis=1, method="hazen")
    assert (actual == np.quantile(np.arange(0, 80, 10), 0.25, method="hazen")).all()
    assert list_actions(events) == [("cupy.quantile", "rerouted")]


def test_routines_that_need_no_guard(events):
    ones = cupy.ones(2**32 + 8, "int8")
    assert cupy.cumsum(ones, dtype="uint32")[-1] == 8
    ones[-3] = 5
    assert (ones.argmax(), ones.sum()) == (2**32 + 5, 2**32 + 12)
    assert ones[[-3, 5]].tolist() == [5, 1]
    assert cupy.flatnonzero(ones > 1).tolist() == [2**32 + 5]
    assert events == []


def write_into(out, function):
    assert function(out).data.ptr == out.data.ptr
    return out


PRODUCT_CALLS = [
    lambda x: x(70, 9) @ x(9, 5),
    lambda x: x(3, 1100) @ x(1100),
    lambda x: x(2100) @ x(2100, 2),
    lambda x: x(2, 1, 3, 70) @ x(3, 70, 2),
    lambda x: x(70) @ x(3, 70, 2),
    lambda x: cupy.matmul(x(2, 70, 3), x(3)),
    lambda x: cupy.matmul(x(9, 70).T, x(9, 5), dtype="float64"),
    lambda x: np.matmul(x(70, 9), x(9, 5)),
    lambda x: write_into(x(5, 70).T, lambda out: cupy.matmul(x(70, 9), x(9, 5), out=out)),
    lambda x: write_into(x(70, 70), lambda out: cupy.dot(out, out, out=out)),
    lambda x: cupy.dot(x(7, 10, 9), x(2, 9, 5)),
    lambda x: cupy.tensordot(x(7, 4, 10), x(10, 3, 7), ([0, 2], [2, 0])),
    lambda x: cupy.inner(x(3, 70), x(2, 70)),
    lambda x: cupy.einsum("bik,bjk->bij", x(2, 3, 70), x(2, 4, 70)),
]
OTHER_CALLS = [
    lambda x: x(9, 20).cumsum(1),
    lambda x: x(5, 6, 7).cumsum(-2, dtype="float64"),
    lambda x: cupy.cumprod(x(200, 3) ** 0, axis=0),
    lambda x: write_into(x(9, 200), lambda out: cupy.cumsum(out, 1, out=out)),
    lambda x: write_into(x(200, 9).T, lambda out: cupy.cumsum(x(9, 200), 1, out=out)),
    lambda x: x(3, 5, 9)[:, make_integers(4, 5)],
    lambda x: x(3, 5, 9)[:, make_integers(70), make_integers(70)],
    lambda x: write_into(x(70, 3).T, lambda out: x(3, 5).take(make_integers(70), 1, out)),
    lambda x: cupy.triu(x(70, 5), -30),
    lambda x: cupy.packbits(x(1001) > 0, bitorder="little"),
    lambda x: cupy.random.RandomState(0).randint(2**31 + 1, size=1000, dtype="int64"),
    lambda x: cupy.quantile(x(9, 20), 0.3, axis=1),
    lambda x: cupy.percentile(x(4, 9, 5), [10, 55], (0, 2), keepdims=True, method="midpoint"),
    lambda x: cupy.quantile(x(9, 20), [0.1, 0.7], method="nearest"),
]


if parse_release(cupy.__version__) >= (14, 3):
    OTHER_CALLS += [
        lambda x: write_into(
            cupy.empty((3, 70)), lambda out: x(3, 5).take(make_integers(70), 1, out)
        ),
        lambda x: cupy.quantile(x(3, 70), [0, 0.31, 1], axis=1, method="inverted_cdf"),
        *(
            lambda x, method=method: cupy.quantile(x(9, 20), [0.01, 0.31, 1], axis=1, method=method)
            for method in ("hazen", "weibull", "median_unbiased", "normal_unbiased")
        ),
    ]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("call", PRODUCT_CALLS + OTHER_CALLS)
def test_lowered_limit(call, dtype, events):
    def x(*shape):
        return make_integers(*shape, dtype=dtype)

    with bigsafe.override(mode="off"):
        expected = call(x)
    with bigsafe.override(limit=64):
        actual = call(x)
    np.testing.assert_allclose(actual.get(), expected.get(), 1e-5, 1e-6, strict=True)
    assert actual.flags.c_contiguous == expected.flags.c_contiguous
    assert events
    events.clear()
    assert cupy.array_equal(call(x), expected)
    assert events == []


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x,
        lambda x: x[None] @ x,
        lambda x: x.dot(x.T, out=x),
        lambda x: x @ 3,
        lambda x: x.cumsum(axis=2),
        lambda x: cupy.quantile(x, 0.5, method="best"),
    ],
)
def test_cupys_errors_are_preserved(call):
    x, errors = make_integers(70, 3), []
    for settings in ({"mode": "off"}, {"limit": 64}):
        with bigsafe.override(**settings), pytest.raises((ValueError, TypeError)) as raised:
            call(x)
        errors.append(repr(raised.value))
    assert errors[0] == errors[1]


def test_cupy_cublas_under_a_lowered_limit(events):
    a, b = (make_integers(*shape, dtype="float32") for shape in ((20, 9), (9, 7)))
    y = cupy.ones(20, "float32")
    with bigsafe.override(limit=64):
        product = cupy.cublas.gemm("N", "N", a, b, alpha=2)
        cupy.cublas.gemv("N", 1, a, b[:, 0].copy(), 3, y)
    assert cupy.array_equal(product, 2 * a @ b)
    assert cupy.array_equal(y, a @ b[:, 0] + 3)
    assert list_actions(events) == [("cublas.sgemm", "chunked"), ("cublas.sgemv", "chunked")]


def test_large_batch_of_small_integer_products_is_not_repaired(events):
    a = make_integers(600_000, 64, 64)
    assert cupy.array_equal((a @ a)[-5:], a[-5:] @ a[-5:])
    assert events == []


def test_arrays_and_bindings_still_pickle():
    x, gemm = make_integers(3, 3), cupy.cuda.cublas.gemmEx
    assert cupy.array_equal(pickle.loads(pickle.dumps(x)) @ x, x @ x)
    assert pickle.loads(pickle.dumps(gemm)) is gemm
