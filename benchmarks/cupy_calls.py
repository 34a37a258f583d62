"""The guards' overhead on CuPy calls within the limits, against the routines that they wrap."""

from collections.abc import Callable
from functools import partial
from inspect import unwrap

import cupy
import cupy.cublas
from cupy_backends.cuda.libs import cublas
from rich.console import Console
from rich.table import Table

from benchmarks.timing import CALL_COLUMNS, build_variants, format_call_cells, measure_times
from bigsafe.probe.run_cupy import build_cublas_arguments
from bigsafe_shims.cublas.hooks import normalize_name, parse_parameters

CALL_COUNT = 100
HOOKS = [
    *((cupy.ndarray, name) for name in ("__matmul__", "dot")),
    *((cupy._core, name) for name in ("matmul", "tensordot_core", "array", "concatenate_method")),
    *((cublas, name) for name in ("gemmEx", "gemmStridedBatchedEx", "sgemv")),
    (cupy._core._routines_math, "scan_core"),
    (cupy._core._routines_indexing, "_take_kernel"),
]
GUARDS = [getattr(*hook) for hook in HOOKS]
ORIGINALS = [unwrap(guard) for guard in GUARDS]


def repeat_call(call: Callable[[], object], guarded: bool) -> None:
    for hook, routine in zip(HOOKS, GUARDS if guarded else ORIGINALS, strict=True):
        setattr(*hook, routine)
    for _ in range(CALL_COUNT):
        call()


def main() -> None:
    x, batch, integers = cupy.ones((32, 32), "f"), cupy.ones((4, 8, 8), "f"), cupy.ones((8, 8), "i")
    vector, indices = x[0], cupy.arange(4)
    y = cupy.empty_like(x)
    arguments = build_cublas_arguments("gemmEx", x, x, y) | {
        "handle": cupy.cuda.device.get_cublas_handle()
    }
    raw_arguments = [arguments[normalize_name(name)] for name in parse_parameters(cublas.gemmEx)]
    calls = {
        "The raw gemmEx binding": lambda: cublas.gemmEx(*raw_arguments),
        "a @ b": lambda: x @ x,
        "a @ b, batched": lambda: batch @ batch,
        "a @ b, integers": lambda: integers @ integers,
        "matmul": lambda: cupy.matmul(x, x),
        "tensordot": lambda: cupy.tensordot(x, x, 1),
        "cublas.gemv": lambda: cupy.cublas.gemv("N", 1.0, x, vector, 0.0, x[1]),
        "cumsum": lambda: x.cumsum(1),
        "a[:, indices]": lambda: x[:, indices],
        "asarray": lambda: cupy.asarray(x),
        "concatenate": lambda: cupy.concatenate((x, x)),
        "a + b, which is not hooked": lambda: x + x,
    }
    table = Table(*CALL_COLUMNS)
    for name, call in calls.items():
        variants = build_variants(
            partial(repeat_call, call, False), partial(repeat_call, call, True)
        )
        times = measure_times(variants, 75, synchronize=cupy.cuda.Device().synchronize)
        table.add_row(name, *format_call_cells(times, CALL_COUNT))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
