"""Parses any cuBLAS GEMM or GEMV into one record type. Needs neither CuPy nor a GPU."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from bigsafe.kernels.view import View
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.split_rules import GEMM

# cudaDataType. The kernels copy a complex number as its bits.
FLOAT32, FLOAT64, FLOAT16, COMPLEX64, COMPLEX128, BFLOAT16 = 0, 1, 2, 4, 5, 14
DTYPES = {
    FLOAT32: "float32",
    FLOAT64: "float64",
    FLOAT16: "float16",
    3: "int8",
    COMPLEX64: "uint64",
    COMPLEX128: "bits128",
    7: "uint16",
    8: "uint8",
    10: "int32",
    BFLOAT16: "bfloat16",
}
_TYPES_BY_PREFIX = {"s": FLOAT32, "d": FLOAT64, "c": COMPLEX64, "z": COMPLEX128}
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # Adding 1 gives the _PEDANTIC variant.
_DEFAULT_ALGORITHM = -1
_BATCHED_RULE = GEMM._replace(signature="?b m k, ?b k n -> b m n")
# A binding's arguments, by their names in lower case and without underscores.
Arguments = Mapping[str, int]


class Gemm(NamedTuple):
    """C = alpha op(A) op(B) + beta C. Each matrix is a row-major batch in its memory order."""

    handle: int
    transposes: tuple[int, int]
    alpha: int
    beta: int
    matrices: tuple[View, ...]  # A, B and C
    data_types: tuple[int, ...]
    compute_type: int
    algorithm: int
    pointer_count: int  # If not 0, each matrix pointer addresses an array of this many pointers.

    @classmethod
    def from_arguments(cls, prefix: str, args: Arguments) -> Self | None:
        """`prefix` starts the binding's name. Return None if cuBLAS rejects or skips the call."""
        is_gemv, has_pointer_arrays = "incx" in args, "aarray" in args
        prefix_type, batch_count = _TYPES_BY_PREFIX.get(prefix, -1), args.get("batchcount", 1)
        types = tuple(args.get(f"{name}type", prefix_type) for name in "abc")
        transposes = (args["trans"], 0) if is_gemv else (args["transa"], args["transb"])
        if not DTYPES.keys() >= set(types) or not set(transposes) <= {0, 1, 2} or batch_count < 1:
            return None
        m, n, (transa, transb) = args["m"], args["n"], transposes
        if is_gemv:
            shapes = {"a": (n, m), "x": (1, m if transa else n), "y": (1, n if transa else m)}
        else:
            k = args["k"]
            shapes = {"a": (m, k) if transa else (k, m), "b": (k, n) if transb else (n, k)}
            shapes["c"] = n, m
        views = []
        for (name, (rows, columns)), data_type in zip(shapes.items(), types, strict=True):
            ld, increment = args.get(f"ld{name}", columns), args.get(f"inc{name}", 1)
            if min(rows, columns) < is_gemv or ld < columns or not increment:
                return None
            strides = args.get(f"stride{name}", 0), ld, increment
            count = batch_count if strides[0] or (name in "cy" and not has_pointer_arrays) else 1
            pointer = args[f"{name}array" if has_pointer_arrays else name]
            views.append(View(pointer, (count, rows, columns), strides, DTYPES[data_type]))
        # A GEMV never rounds to TF32, whatever the handle's math mode.
        compute = (_COMPUTE_64F if prefix_type in (FLOAT64, COMPLEX128) else _COMPUTE_32F) + is_gemv
        return cls(
            *(args["handle"], transposes, args["alpha"], args["beta"], tuple(views), types),
            *(args.get("computetype", compute), args.get("algo", _DEFAULT_ALGORITHM)),
            batch_count if has_pointer_arrays else 0,
        )

    def describe_operands(self) -> list[Operand]:
        steps = [1 if transposed else -1 for transposed in (*self.transposes, 0)]
        pairs = list(zip(self.matrices, steps, strict=True))
        shapes = [(view.shape[0], *view.shape[1:][::step]) for view, step in pairs]
        labels = _BATCHED_RULE.label_axes(shapes[:2], shapes[2:], {})
        return [
            Operand(name, view.shape, view.strides, view.itemsize, (axes[0], *axes[1:][::step]))
            for name, (view, step), axes in zip("ABC", pairs, labels, strict=True)
        ]


def format_version(version_number: int) -> str:
    """Format the result of cublasGetVersion, whose major part moved up a digit within 11.x."""
    major, rest = divmod(version_number, 10_000 if version_number >= 100_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def describe_gemm(name: str, gemm: Gemm, version: str, aliases: tuple[str, ...] = ()) -> Call:
    """`name` is CuPy's name for the binding. Only a strided binding has a batch axis."""
    first = 0 if "Strided" in name else 1
    a, b, c = (
        o._replace(shape=o.shape[first:], strides=o.strides[first:], axes=o.axes[first:])
        for o in gemm.describe_operands()
    )
    variant = "".join("T" if transposed else "N" for transposed in gemm.transposes)
    target = Target("cublas", version, "cuda")
    return Call(f"cublas.{name}", target, (a, b), (c,), GEMM.limits, variant, aliases)
