"""The 64-bit kernels against a plain copy, and torch's rerouted calls against split-and-cat."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn import functional

import bigsafe
from benchmarks.timing import FORCE_REPAIR_LIMIT, measure_medians
from bigsafe.kernels import elementwise, rows
from tests.support.gpu_checks import create_view

TENSOR_BYTES = 8_800_000_000
LENGTHS = 64, 65, 256, 1001, 1024, 4096, 4097, 16_384, 50_257, 65_536, 262_143, 262_144
DTYPES = "float16", "bfloat16", "float32"
Calls = dict[str, Callable[[], object]]


def build_kernel_calls(data: Tensor, out: Tensor, length: int) -> Calls:
    """Each call reads and writes as many bytes as the copy does."""
    row_count = len(data) // (length + 8)
    x, y = (t[: row_count * length].view(row_count, length) for t in (data, out))
    strided = data.as_strided(x.shape, (length + 8, 1))
    weight, bias = (torch.randn_like(x[0]) for _ in range(2))
    indices = torch.randperm(row_count, device="cuda", dtype=torch.int32)

    def run_row_op(op: str, *vectors: Tensor) -> None:
        operands, pointers = (x.data_ptr(), y.data_ptr()), [t.data_ptr() for t in vectors]
        rows.get_row_kernel(op, create_view(x).dtype, length, *operands, *pointers)(
            *operands, row_count, 1e-5
        )

    return {
        "copy": lambda: y.copy_(x),
        "softmax": partial(run_row_op, "softmax"),
        "log_softmax": partial(run_row_op, "log_softmax"),
        "layer_norm": partial(run_row_op, "layer_norm", weight, bias),
        "rms_norm": partial(run_row_op, "rms_norm", weight),
        "Relu": lambda: elementwise.apply_op("Relu", create_view(y), create_view(x)),
        "Erf": lambda: elementwise.apply_op("Erf", create_view(y), create_view(x)),
        "Add a row": lambda: elementwise.apply_op(
            "Add", create_view(y), create_view(x), create_view(bias)
        ),
        "Gather rows": lambda: elementwise.gather_slices(
            create_view(y[None]), create_view(x[None]), create_view(indices)
        ),
        "Strided copy": lambda: elementwise.copy_view(create_view(y), create_view(strided)),
    }


def measure_speedups(data: Tensor, length: int) -> dict[str, float]:
    x = data[: len(data) // length * length].view(-1, length)
    w, b = (torch.randn_like(x[0]) for _ in range(2))
    ops = {
        "softmax": lambda x: x.softmax(1),
        "log_softmax": lambda x: x.log_softmax(1),
        "layer_norm": lambda x: functional.layer_norm(x, w.shape, w, b),
        "rms_norm": lambda x: functional.rms_norm(x, w.shape, w),
    }

    def run_repaired(op: Callable[[Tensor], Tensor]) -> None:
        with bigsafe.override(mode="repair", limit=FORCE_REPAIR_LIMIT):
            op(x)

    def split_and_cat(op: Callable[[Tensor], Tensor]) -> None:
        torch.cat([op(chunk) for chunk in x.split(2**30 // length)])

    speedups = {}
    for name, op in ops.items():
        variants = {"repaired": partial(run_repaired, op), "cat": partial(split_and_cat, op)}
        times = measure_medians(variants, rounds=3, calls=2, synchronize=torch.cuda.synchronize)
        assert bigsafe.events()[-1].action == "rerouted"
        speedups[name] = times["cat"] / times["repaired"]
    return speedups


def print_table(
    title: str, results: dict[str, dict[tuple[str, int], float]], format_spec: str
) -> None:
    table = Table("Op", *map(str, LENGTHS), *DTYPES, "All", title=title, box=None)
    for name, cells in results.items():
        means = (
            geometric_mean(value for key, value in cells.items() if column in (*key, None))
            for column in (*LENGTHS, *DTYPES, None)
        )
        table.add_row(name, *(format(mean, format_spec) for mean in means))
    all_values = [value for cells in results.values() for value in cells.values()]
    mean, minimum = (format(f(all_values), format_spec) for f in (geometric_mean, min))
    table.caption = f"Geometric means. Of all: {mean}, minimum {minimum}."
    Console(width=160).print(table)


def main() -> None:
    bigsafe.configure(mode="off")
    bandwidth_ratios, speedups = defaultdict(dict), defaultdict(dict)
    for dtype in DTYPES:
        torch_dtype = getattr(torch, dtype)
        data = torch.randn(TENSOR_BYTES // torch_dtype.itemsize, dtype=torch_dtype, device="cuda")
        out = torch.empty_like(data)
        calls = {length: build_kernel_calls(data, out, length) for length in LENGTHS}
        with ThreadPoolExecutor() as pool:  # Compiles them in parallel.
            list(
                pool.map(
                    lambda call: call(), (c for by_name in calls.values() for c in by_name.values())
                )
            )
        for length in LENGTHS:
            times = measure_medians(
                calls[length], rounds=3, calls=2, synchronize=torch.cuda.synchronize
            )
            copy = times.pop("copy")
            for name, seconds in times.items():
                bandwidth_ratios[name][dtype, length] = copy / seconds
            for name, speedup in measure_speedups(data, length).items():
                speedups[name][dtype, length] = speedup
    print_table(
        f"Share of a copy's bandwidth, {torch.cuda.get_device_name()}", bandwidth_ratios, ".0%"
    )
    print_table("Speed-up of the torch call over split-and-cat", speedups, ".2f")


if __name__ == "__main__":
    main()
