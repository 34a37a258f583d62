"""Chunked repairs on 2.3e9 elements, against their chunks alone and against split-and-cat."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch.nn import functional

import bigsafe
from benchmarks.timing import FORCE_REPAIR_LIMIT, measure_medians

aten = torch.ops.aten
TOTAL_ELEMENTS = 2_300_000_000
CHUNK_ELEMENTS = 2**28


def build_cases() -> list[tuple[str, Any, tuple[int, ...], tuple[Any, ...]]]:
    """Each case is a name, the op, the row shape of its first argument, and its other arguments."""
    weight = torch.randn(1024, 1024, dtype=torch.half, device="cuda")
    return [
        ("softmax", aten._softmax, (1024, 8), (1, False)),
        ("log_softmax", aten._log_softmax, (50, 1000), (1, False)),
        ("cumsum", aten.cumsum, (8, 300), (1,)),
        ("cummax", aten.cummax, (4, 1024), (1,)),
        ("mm", aten.mm, (1024,), (weight,)),
        ("topk", aten.topk, (4096,), (8,)),
        ("sort", aten.sort, (100,), (1,)),
        ("tril", aten.tril, (200, 200), ()),
        ("reflection_pad2d", aten.reflection_pad2d, (4, 256, 256), ([1, 1, 1, 1],)),
        ("avg_pool2d", aten.avg_pool2d, (3, 224, 224), ([3, 3], [2, 2])),
        ("max_pool2d", aten.max_pool2d_with_indices, (3, 224, 224), ([2, 2],)),
        ("upsample_nearest2d", aten.upsample_nearest2d, (1, 999, 999), ([700, 700],)),
        ("index_select", aten.index_select, (1024,), (1, torch.arange(1000, device="cuda"))),
        # These have no ``out=`` overload, so the chunks-alone baseline does not concatenate.
        ("conv2d", functional.conv2d, (64, 56, 56), (weight[:64, :576].reshape(64, 64, 3, 3),)),
        ("group_norm", functional.group_norm, (64, 56, 56), (8,)),
        ("attention", lambda x: functional.scaled_dot_product_attention(x, x, x), (8, 512, 64), ()),
    ]


def measure_case(name: str, op: Any, x: torch.Tensor, other_args: tuple[Any, ...]) -> list[str]:
    def run_repair() -> Any:
        with bigsafe.override(limit=FORCE_REPAIR_LIMIT):
            return op(x, *other_args)

    torch.cuda.reset_peak_memory_stats()
    results = run_repair()
    extra_gib = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30
    chunk_rows = CHUNK_ELEMENTS // x[0].numel()
    has_out = hasattr(op, "overloads")
    launches = build_out_launches(op, x, other_args, results, chunk_rows) if has_out else None
    del results

    def run_chunks_alone() -> None:
        with bigsafe.override(mode="off"):
            for launch in launches or (
                partial(op, chunk, *other_args) for chunk in x.split(chunk_rows)
            ):
                launch()

    def split_and_cat() -> None:
        with bigsafe.override(mode="off"):
            chunk_results = [op(chunk, *other_args) for chunk in x.split(chunk_rows)]
            is_tuple = isinstance(chunk_results[0], tuple)
            for output_chunks in zip(*chunk_results, strict=True) if is_tuple else [chunk_results]:
                torch.cat(output_chunks)

    variants = {"bigsafe": run_repair, "alone": run_chunks_alone, "cat": split_and_cat}
    seconds = measure_medians(variants, rounds=6, synchronize=torch.cuda.synchronize)
    repair_time, chunks_time, cat_time = seconds.values()
    figures = 1000 * repair_time, repair_time / chunks_time, cat_time / repair_time, extra_gib
    return [name, *(f"{figure:.2f}" for figure in figures)]


def build_out_launches(
    op: Any, x: torch.Tensor, other_args: tuple[Any, ...], results: Any, chunk_rows: int
) -> list[Callable[[], Any]]:
    out_overload = next(getattr(op, name) for name in ("out", "values") if name in op.overloads())
    out_names = [argument.name for argument in out_overload._schema.arguments if argument.is_out]
    tensors = (x, *results) if isinstance(results, tuple) else (x, results)
    return [
        partial(out_overload, chunk, *other_args, **dict(zip(out_names, outs, strict=True)))
        for chunk, *outs in zip(*(t.split(chunk_rows) for t in tensors), strict=True)
    ]


def main() -> None:
    columns = (
        "Op",
        "ms",
        "Time relative to chunks alone",
        "Speed-up over split-and-cat",
        "GiB beyond the output",
    )
    table = Table(*columns, title=torch.cuda.get_device_name())
    data = torch.randn(TOTAL_ELEMENTS, dtype=torch.float16, device="cuda")
    for name, op, shape, other_args in build_cases():
        row_elements = torch.Size(shape).numel()
        x = data[: TOTAL_ELEMENTS // row_elements * row_elements].view(-1, *shape)
        table.add_row(*measure_case(name, op, x, other_args))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
