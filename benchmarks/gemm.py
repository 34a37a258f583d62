"""Repaired cuBLAS calls on strided operands, against the same call on contiguous ones."""

from functools import partial

import cupy
import torch
from rich.console import Console
from rich.table import Table

import bigsafe
from benchmarks.timing import FORCE_REPAIR_LIMIT, measure_medians
from bigsafe.probe.run_cupy import call_cublas

# For y = x @ weight: the dtype, the rows, terms and columns, and the row strides that are huge.
CASES = [
    ("float16", 16_384, 16_384, 16_384, {"x": 2**18, "y": 2**18}),
    ("float16", 16_384, 16_384, 16_384, {"weight": 2**18}),
    ("float16", 40_000, 8192, 12_000, {"y": 100_000}),
    ("float16", 2048, 32_768, 32_768, {"x": 2**21, "y": 2**21}),
    ("float16", 1_100_000, 2048, 2048, {}),
    ("float32", 8192, 8192, 8192, {"x": 300_000, "weight": 300_000, "y": 300_000}),
]


def make_matrix(rows: int, columns: int, dtype: str, stride: int | None = None) -> cupy.ndarray:
    options = {"dtype": getattr(torch, dtype), "device": "cuda"}
    return cupy.from_dlpack(
        torch.empty_strided((rows, columns), (stride or columns, 1), **options).normal_()
    )


def measure_case(dtype: str, n: int, k: int, m: int, strides: dict[str, int]) -> list[str]:
    shapes = {"x": (n, k), "weight": (k, m), "y": (n, m)}
    contiguous = {name: make_matrix(*shape, dtype) for name, shape in shapes.items()}
    strided = contiguous | {
        name: make_matrix(*shapes[name], dtype, s) for name, s in strides.items()
    }

    def run_gemm(operands: dict[str, cupy.ndarray], **settings: object) -> None:
        with bigsafe.override(**settings):
            call_cublas("gemmEx", **operands)

    last_event = bigsafe.events()[-1:]
    variants = {
        "repaired": partial(run_gemm, strided, mode="repair", limit=FORCE_REPAIR_LIMIT),
        "contiguous": partial(run_gemm, contiguous),
    }
    repaired, baseline = measure_medians(
        variants, rounds=9, calls=3, synchronize=torch.cuda.synchronize
    ).values()
    assert bigsafe.events()[-1] is not next(iter(last_event), None)
    layout = ", ".join(f"{name} {stride:,}" for name, stride in strides.items()) or "contiguous"
    return [
        dtype,
        f"{n:,} x {k:,} x {m:,}",
        layout,
        f"{1000 * repaired:.1f}",
        f"{baseline / repaired:.0%}",
    ]


def main() -> None:
    bigsafe.configure(mode="off")
    columns = "Type", "Rows x terms x columns", "Row strides", "ms", "Relative speed"
    table = Table(*columns, title=torch.cuda.get_device_name())
    for case in CASES:
        table.add_row(*measure_case(*case))
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
