"""Measures the launch overhead of the Triton and RawKernel guards. Needs a CUDA device with 10 GB.

The baseline is the same launch with the guard bypassed.
"""

from collections.abc import Callable

import cupy
import torch
import triton
import triton.language as tl
from rich.console import Console
from rich.table import Table

import bigsafe
from benchmarks.timing import (
    CALL_COLUMNS,
    build_variants,
    format_call_cells,
    measure_medians,
    measure_times,
)

ROWS, COLUMNS = 524_416, 4096
RAW_SOURCE = """extern "C" __global__ void add(const float* a, const float* b, float* c, size_t n) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}"""


@triton.jit
def add_vectors(a, b, c, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)


@triton.jit
def double_rows(x, stride, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    pointers = x + (row * stride + tl.arange(0, BLOCK))
    tl.store(pointers, tl.load(pointers) * 2)


def measure_overhead(unguarded: Callable[[], object], guarded: Callable[[], object]) -> list[str]:
    variants = build_variants(unguarded, guarded)
    return format_call_cells(
        measure_times(variants, rounds=300, calls=50, synchronize=torch.cuda.synchronize)
    )


def measure_triton_launch(element_count: int) -> list[str]:
    a, b, c = (torch.zeros(element_count, device="cuda") for _ in range(3))
    kernel = add_vectors[(1,)](a, b, c, 1024, BLOCK=1024)

    def bind_launcher(launcher: object) -> Callable[[], object]:
        def launch() -> None:
            kernel.run = launcher
            add_vectors[(1,)](a, b, c, 1024, BLOCK=1024)

        return launch

    return measure_overhead(bind_launcher(kernel._run), bind_launcher(kernel.run))


def measure_raw_launch(element_count: int) -> list[str]:
    kernel = cupy.RawKernel(RAW_SOURCE, "add")
    arguments = (4,), (256,), (*(cupy.zeros(element_count, "float32") for _ in range(3)), 1024)
    unguarded = cupy.RawKernel.__call__.__wrapped__
    return measure_overhead(lambda: unguarded(kernel, *arguments), lambda: kernel(*arguments))


def measure_widened_kernel() -> None:
    x = torch.zeros(ROWS, COLUMNS, dtype=torch.bfloat16, device="cuda")
    variants = {
        "written in 64 bits": lambda: double_rows[(ROWS,)](x, COLUMNS, True, COLUMNS),
        "widened": lambda: double_rows[(ROWS,)](x, COLUMNS, False, COLUMNS),
    }
    for name, seconds in measure_medians(
        variants, 30, calls=3, synchronize=torch.cuda.synchronize
    ).items():
        print(f"Triton on bf16 {list(x.shape)}, {name}: {1000 * seconds:.3f} ms")
    assert bigsafe.events()[-1].action == "rerouted"


def main() -> None:
    table = Table(*CALL_COLUMNS, title=f"Triton {triton.__version__}, CuPy {cupy.__version__}")
    for measure_launch, runtime in (
        (measure_triton_launch, "Triton"),
        (measure_raw_launch, "RawKernel"),
    ):
        table.add_row(f"{runtime}, three small operands", *measure_launch(1024))
        table.add_row(f"{runtime}, three operands of 1 GiB, found safe", *measure_launch(2**28))
    Console(width=120).print(table)
    torch.cuda.empty_cache()
    measure_widened_kernel()


if __name__ == "__main__":
    main()
