"""The cuDF guard on real pylibcudf, without a GPU.

Columns, tables and slicing are pylibcudf's own. A call that passes reaches libcudf, which fails
without a driver. To check how a repair splits and concatenates, NumPy replaces the kernels.
"""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import bigsafe
from bigsafe_shims.cudf.describe import FUNCTIONS
from bigsafe_shims.cudf.hooks import CudfGuard

plc = pytest.importorskip("pylibcudf", reason="needs pylibcudf, which .ci/oldest installs")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its columns are in host memory")

ROW_COUNT = 1_200_000_000
INT64 = plc.DataType(plc.TypeId.INT64)
ADD = plc.binaryop.BinaryOperator.ADD


def wrap_memory(array):
    interface = array.__array_interface__ | {"strides": None}
    return plc.gpumemoryview(SimpleNamespace(__cuda_array_interface__=interface, array=array))


def create_column(array):
    return plc.Column(INT64, len(array), wrap_memory(array), None, 0, 0, [])


def create_zeros(row_count):
    return create_column(np.broadcast_to(np.int64(0), row_count))


def create_strings(size):
    offsets = np.array([0, size], np.int32)
    offsets = plc.Column(plc.DataType(plc.TypeId.INT32), 2, wrap_memory(offsets), None, 0, 0, [])
    characters = wrap_memory(np.broadcast_to(np.uint8(0), size))
    return plc.Column(plc.DataType(plc.TypeId.STRING), 1, characters, None, 0, 0, [offsets])


def view_array(column_or_table):
    column_or_table = (
        column_or_table.columns()[0] if isinstance(column_or_table, plc.Table) else column_or_table
    )
    return column_or_table.data().obj.array[column_or_table.offset() :][: column_or_table.size()]


def call_guarded(version, name, launch, *args, concatenate=None, **kwargs):
    return CudfGuard(plc, version, concatenate).check_call(name, launch, None, args, kwargs)


def build_binary_call(row_count):
    return "binary_operation", create_zeros(row_count), create_zeros(row_count), ADD, INT64


def build_rolling_call(row_count, agg=plc.aggregation.sum):
    return "rolling_window", create_zeros(row_count), 3, 0, 1, agg()


def build_partition_call(row_count, count):
    return "hash_partition", plc.Table([create_zeros(row_count)]), [0], count


CASES = {
    "concatenate": (("concatenate", [create_zeros(ROW_COUNT // 5)] * 5), "22.02", "22.04"),
    "tables": (("concatenate", [plc.Table([create_zeros(ROW_COUNT // 5)])] * 5), "22.02", "22.04"),
    "strings": (("concatenate", [create_strings(ROW_COUNT // 5)] * 5), "23.08", "23.10"),
    "binary": (build_binary_call(ROW_COUNT), "24.10", "24.12"),
    "longest binary": (build_binary_call(2**31 - 1), "24.10", "24.12"),
    "rolling": (build_rolling_call(ROW_COUNT), "24.12", "25.02"),
    "partition": (build_partition_call(200_000_000, 5128), "26.02", "26.04"),
}


@pytest.mark.parametrize("case", CASES)
def test_flagged_until_the_fix(case, events):
    (name, *args), affected, fixed = CASES[case]
    with bigsafe.override(mode="strict"):
        with pytest.raises(bigsafe.IndexOverflowError, match=rf"(?s)cudf\.{name} .*known bug"):
            call_guarded(affected, name, None, *args)
        for version in (fixed, "26.10.02"):
            assert call_guarded(version, name, lambda *actual: list(actual), *args) == args
    assert [event.action for event in events] == ["raised"]


@pytest.mark.parametrize("case", CASES)
def test_installed_release_is_refused_or_calls_libcudf(case):
    from pylibcudf._version import __version__

    (name, *args), _, fixed = CASES[case]
    function = getattr(getattr(plc, FUNCTIONS[name].module), name)
    error = "too large for 32-bit" if __version__ < fixed else "(?i)cuda.*driver"
    with bigsafe.override(mode="strict"), pytest.raises(Exception, match=error):
        function(*args)
    with bigsafe.override(allow="pylibcudf.*"), pytest.raises(Exception, match=r"(?i)cuda.*driver"):
        function(*args)


@pytest.mark.parametrize(
    "case",
    [
        build_binary_call(2**30),
        build_partition_call(200_000_000, 1024),
        build_partition_call(200_000_000, 2748),
        (
            "binary_operation",
            create_zeros(ROW_COUNT),
            create_zeros(5),
            ADD,
            INT64,
        ),  # cuDF rejects these two.
        ("concatenate", [create_zeros(ROW_COUNT)] * 2),
    ],
)
def test_other_calls_pass_on_any_release(case):
    name, *args = case
    with bigsafe.override(mode="strict"):
        assert call_guarded("21.12", name, lambda *actual: list(actual), *args) == args


@pytest.mark.parametrize(
    ("version", "case"),
    [
        ("24.12", build_rolling_call(ROW_COUNT, plc.aggregation.argmax)),
        ("24.12", ("rolling_window", *[create_zeros(ROW_COUNT)] * 3, 1, plc.aggregation.sum())),
        (
            "24.12",
            ("rolling_window", create_zeros(ROW_COUNT), 2**31 - 1, 0, 1, plc.aggregation.sum()),
        ),
        ("22.02", build_binary_call(ROW_COUNT)),  # Its chunks could not be concatenated.
    ],
)
def test_refused_where_chunks_would_be_wrong(version, case):
    with pytest.raises(
        bigsafe.IndexOverflowError, match=r"fits is 1073741824 rows.\s+.* no repair"
    ):
        call_guarded(version, case[0], None, *case[1:])


@pytest.fixture
def slicing():
    try:
        plc.copying.slice(create_zeros(2), [0, 1])
    except RuntimeError:
        pytest.skip("needs a pylibcudf that slices with no driver, such as 24.12 or 26.02")


@pytest.mark.parametrize("case", ["binary", "rolling"])
def test_chunks_at_real_size_are_within_the_limit(case, slicing, events):
    (name, *args), affected, _ = CASES[case]
    launched = []

    def launch(first, *_):
        launched.append(first.size())
        return first

    parts = call_guarded(affected, name, launch, *args, concatenate=list)
    assert max(launched) <= 2**30
    assert np.cumsum([0, *(p.size() for p in parts)]).tolist() == [
        *(p.offset() for p in parts),
        ROW_COUNT,
    ]
    assert [event.action for event in events] == ["chunked"]


def concatenate_parts(parts):
    result = create_column(np.concatenate([view_array(part) for part in parts]))
    return plc.Table([result]) if isinstance(parts[0], plc.Table) else result


def add_columns(lhs, rhs, op, output_type):
    return create_column(view_array(lhs) + view_array(rhs))


def sum_windows(source, preceding_window, following_window, min_periods, agg):
    x = view_array(source)
    bounds = ((i - preceding_window + 1, i + following_window + 1) for i in range(len(x)))
    return create_column(
        np.array([x[max(start, 0) : max(stop, 0)].sum() for start, stop in bounds])
    )


X, Y = (create_column(np.random.default_rng(seed).integers(0, 10**9, 1000)) for seed in (0, 1))


@pytest.mark.parametrize(
    ("name", "kernel", "args", "kwargs"),
    [
        ("binary_operation", add_columns, (X,), {"rhs": Y, "op": ADD, "output_type": INT64}),
        *(
            ("rolling_window", sum_windows, (X, *sides, 1, plc.aggregation.sum()), {})
            for sides in [(1, 0), (7, 0), (3, 9), (-2, 6), (8, -3)]
        ),
    ],
)
def test_chunked_result_equals_the_unsplit_one(name, kernel, args, kwargs, slicing, events):
    with bigsafe.override(limit=100):
        actual = call_guarded("26.10", name, kernel, *args, concatenate=concatenate_parts, **kwargs)
    np.testing.assert_array_equal(view_array(actual), view_array(kernel(*args, **kwargs)))
    assert [event.action for event in events] == ["chunked"]


@pytest.mark.parametrize("offsets", [7, 8])  # Later releases end the offsets with the row count.
def test_partitions_of_chunks_are_merged(offsets, slicing):
    def partition_by_remainder(table, keys, count):
        x = view_array(table)[np.argsort(view_array(table) % count, kind="stable")]
        return plc.Table([create_column(x)]), np.searchsorted(x % count, range(offsets)).tolist()

    args = plc.Table([X]), [0], 7
    with bigsafe.override(limit=100):
        table, starts = call_guarded(
            "26.02", "hash_partition", partition_by_remainder, *args, concatenate=concatenate_parts
        )
    np.testing.assert_array_equal(view_array(table), view_array(partition_by_remainder(*args)[0]))
    assert starts == partition_by_remainder(*args)[1]


def test_guarded_functions_still_pickle_and_raise_their_own_errors():
    function = plc.binaryop.binary_operation
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    with pytest.raises(TypeError):
        plc.concatenate.concatenate(5)
    guard = bigsafe.status().guards["cudf"]
    assert (guard.state, guard.gaps) == ("guarded", ())
    assert "neither they nor the repairs were run on a GPU" in guard.detail
