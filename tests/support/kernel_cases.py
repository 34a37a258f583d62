"""Small calls of every kernel, checked on the host. A sanitizer runs this as a script."""

import math
from functools import partial

import cupy
import ml_dtypes
import numpy as np

from bigsafe.kernels import elementwise, gemm, rows
from bigsafe.kernels.view import View, get_opmath_dtype

HALF_DTYPES = ("float16", "bfloat16")
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0]
OPS = {
    **{op: getattr(np, op.lower()) for op in ("Abs", "Ceil", "Exp", "Floor", "Log", "Reciprocal")},
    **{"Neg": np.negative, "Sqrt": np.sqrt, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)},
    **{"Relu": lambda x: np.maximum(x, 0), "Sigmoid": lambda x: 1 / (1 + np.exp(-x))},
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide},
    **{"Max": np.maximum, "Min": np.minimum},
    "Clip": lambda x, low, high: np.where((y := np.where(x < low, low, x)) > high, high, y),
}


def make_random(shape, dtype, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    if dtype == "bool":
        return values > 1
    return (values if "float" in dtype else (values * 50).astype(np.int64)).astype(dtype)


class MirroredArray:
    """A host array, or a view of one, and its copy in a device allocation of the exact size."""

    def __init__(self, base, select=lambda base: base):
        self.base, self.select, self.host = base, select, select(base)
        self.memory = cupy.asarray(base.reshape(-1).view(np.uint8))
        pointer = self.memory.data.ptr + self.host.ctypes.data - base.ctypes.data
        strides = tuple(stride // base.itemsize for stride in self.host.strides)
        self.view = View(pointer, self.host.shape, strides, base.dtype.name)

    def assert_equals(self, expected, tolerance=None):
        """Assert that the view equals `expected`, and that the rest of `base` is unchanged."""
        expected_base, dtype = self.base.copy(), self.base.dtype
        self.select(expected_base)[...] = expected
        actual = self.memory.get().view(dtype).reshape(expected_base.shape)
        if "float" not in dtype.name:
            return np.testing.assert_array_equal(actual, expected_base)
        rtol = float(ml_dtypes.finfo(dtype).eps) * (1 if dtype.name in HALF_DTYPES else 32)
        atol = rtol if tolerance is None else tolerance
        return np.testing.assert_allclose(
            actual.astype(float), expected_base.astype(float), rtol, atol
        )


def check_row_op(op, dtype, length, row_count=7, offsets=(0, 0, 0)):
    def upload_values(values, offset):
        base = np.concatenate([np.ones(offset), values.reshape(-1)]).astype(dtype)
        return MirroredArray(base, lambda base: base[offset:].reshape(values.shape))

    values = make_random((row_count, length), "float64") + 30
    if row_count > 5:
        values[1, -1], values[2, 0], values[3], values[4, 0] = np.nan, np.inf, -np.inf, -np.inf
    x, y = upload_values(values, offsets[0]), upload_values(np.full_like(values, 7), offsets[1])
    reference, pointers = x.host.astype(float), [x.view.pointer, y.view.pointer]
    if "softmax" in op:
        rows.get_row_kernel(op, dtype, length, *pointers)(*pointers, row_count)
        reference -= reference.max(1, keepdims=True)
        reference -= np.log(np.exp(reference).sum(1, keepdims=True))
        return (
            y.assert_equals(reference)
            if op == "log_softmax"
            else y.assert_equals(np.exp(reference), 1e-7)
        )
    weight, bias = (
        upload_values(make_random(length, "float64", seed), offsets[2]) for seed in (1, 2)
    )
    means, rstds = (MirroredArray(np.zeros(row_count, get_opmath_dtype(dtype))) for _ in range(2))
    vectors = weight.view.pointer, bias.view.pointer
    kernel = rows.get_row_kernel(op, dtype, length, *pointers, *vectors)
    kernel(*pointers, row_count, 1e-5, means.view.pointer, rstds.view.pointer)
    reference -= reference.mean(1, keepdims=True) if op == "layer_norm" else 0
    rstd = ((reference**2).mean(1, keepdims=True) + 1e-5) ** -0.5
    tolerance = 1e-12 if dtype == "float64" else 1e-4
    y.assert_equals(
        reference * rstd * weight.host.astype(float) + bias.host.astype(float), tolerance
    )
    return rstds.assert_equals(rstd[:, 0], tolerance)


def check_special_values(op, dtype):
    arity = 3 if op == "Clip" else 2 if op in ("Add", "Sub", "Mul", "Div", "Max", "Min") else 1
    values = (
        np.concatenate([SPECIAL_VALUES, make_random(14, "float64")])
        if "float" in dtype
        else make_random(19, dtype)
    )
    inputs = [MirroredArray(values.astype(dtype).reshape(-1, *[1] * i)) for i in range(arity)]
    out = MirroredArray(np.ones((19,) * arity, dtype))
    elementwise.apply_op(op, out.view, *(x.view for x in inputs))
    out.assert_equals(
        OPS[op](*(x.host.astype(float if "float" in dtype else dtype) for x in inputs))
    )


LAYOUTS = {
    "contiguous": lambda a: a,
    "misaligned": lambda a: a.reshape(-1)[3:],
    "odd rows": lambda a: a[:, :, 1:-2],
    "odd planes": lambda a: a[1:, 1:, :-1],
    "short rows": lambda a: a[:, :, 2:5],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, ::2, ::-3],
    "one value": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
}


def check_strided(layout, dtype, output_dtype):
    source = MirroredArray(make_random((5, 9, 70), dtype), LAYOUTS[layout])
    contiguous = MirroredArray(np.ones(source.host.shape, output_dtype))
    elementwise.copy_view(contiguous.view, source.view)
    contiguous.assert_equals(converted := source.host.astype(output_dtype))
    strided = MirroredArray(np.ones((5, 9, 70), output_dtype), LAYOUTS[layout])
    row = MirroredArray(make_random(source.host.shape[-1:], output_dtype, 1))
    elementwise.apply_op("Add", strided.view, contiguous.view, row.view)
    strided.assert_equals(converted + row.host)


def check_gather(shape, dtype, index_type):
    table = MirroredArray(make_random(shape, dtype))
    indices = MirroredArray((np.arange(41) * 7 - 90 * ("u" not in index_type)).astype(index_type))
    out = MirroredArray(np.ones((shape[0], 41, shape[2]), dtype))
    elementwise.gather_slices(out.view, table.view, indices.view)
    out.assert_equals(table.host.take(indices.host.astype(int), 1, mode="wrap"), 0)


def check_product(dtype, m, n, k):
    a = MirroredArray(make_random((2, k, m + 1), dtype), lambda a: a.transpose(0, 2, 1)[:, 1:])
    b = MirroredArray(
        make_random((k, n), dtype, 1), lambda b: np.broadcast_to(b[:, ::-1], (2, k, n))
    )
    c = MirroredArray(np.ones((2, m, n + 3), dtype), lambda c: c[..., 2:-1])
    gemm.multiply_matrices(c.view, a.view, b.view)
    exact_type = float if "float" in dtype else dtype
    c.assert_equals(
        a.host.astype(exact_type) @ b.host.astype(exact_type), 1e-12 if dtype == "float64" else 1e-4
    )


ROW_OPS = ("softmax", "log_softmax", "layer_norm", "rms_norm")
FLOATS = (*HALF_DTYPES, "float32", "float64")
LENGTHS = (1, 7, 8, 64, 65, 1001, 4096, 50_257, 262_143, 1_500_001)
CASES = [
    *(
        partial(check_row_op, ROW_OPS[(i + j) % 4], dtype, length)
        for i, length in enumerate(LENGTHS)
        for j, dtype in enumerate(FLOATS)
    ),
    *(
        partial(check_row_op, op, "float16", 136, row_count, offsets)
        for op in ("softmax", "layer_norm")
        for row_count, offsets in [(0, (0, 0, 0)), (1, (3, 3, 0)), (70, (1, 0, 0)), (9, (0, 0, 5))]
    ),
    *(partial(check_special_values, op, FLOATS[i % 4]) for i, op in enumerate(OPS)),
    *(
        partial(check_special_values, op, t)
        for op, t in [("Mul", "int8"), ("Max", "uint64"), ("Abs", "int32")]
    ),
    *(partial(check_strided, layout, "float16", "float16") for layout in LAYOUTS),
    *(
        partial(check_strided, "odd rows", *types)
        for types in [("int8", "int8"), ("bfloat16", "float32"), ("float64", "float16")]
    ),
    partial(check_gather, (1, 30, 65), "float16", "int64"),
    partial(check_gather, (3, 30, 16), "float32", "int32"),
    partial(check_gather, (3, 30, 1), "int8", "uint16"),
    *(
        partial(check_product, dtype, 70, 65, 37)
        for dtype in (*FLOATS, "int8", "uint16", "int64", "bool")
    ),
    partial(check_product, "int32", 3, 2, 0),
    partial(check_product, "int32", 0, 2, 3),
]


def format_case_id(case):
    return " ".join(map(str, [case.func.__name__, *case.args]))


if __name__ == "__main__":
    cupy.cuda.set_allocator(None)  # A pool would hide an access just past the end.
    np.seterr(all="ignore")
    for case in CASES:
        case()
    print(len(CASES), "cases")
