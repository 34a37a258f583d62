"""Repaired CuPy calls, against CuPy's own throughput per element at an eighth of the size."""

from collections.abc import Callable
from functools import partial

import cupy
from rich.console import Console
from rich.table import Table

import bigsafe
from benchmarks.timing import measure_medians

ELEMENT_COUNT = 4_400_000_000
SIZE_RATIO = 8


def ones(*shape: int, dtype: str = "int8") -> cupy.ndarray:
    return cupy.ones(shape, dtype)


# Each builds a call whose largest array has about `n` elements.
CALLS: dict[str, Callable[[int], Callable[[], object]]] = {
    "cumsum, rows of 1,000": lambda n: partial(ones(n // 1000, 1000, dtype="e").cumsum, 1),
    "cumsum, 29 rows": lambda n: partial(ones(29, n // 29).cumsum, 1, "i"),
    "int8 product, 2 terms": lambda n: partial(ones(n // 50_000, 2).dot, ones(2, 50_000)),
    "int8 product, 256 terms": lambda n: partial(ones(n // 50_000, 256).dot, ones(256, 50_000)),
    "One long sum": lambda n: partial(ones(2, n, dtype="e").dot, ones(n, 1, dtype="e")),
    "take from a small table": lambda n: partial(ones(2, 64, 64).take, ones(n // 128), 1),
}


def main() -> None:
    table = Table("Call", "Repair", "ms", "Of CuPy's own speed")
    for name, build_call in CALLS.items():
        variants = {
            "large": build_call(ELEMENT_COUNT),
            "small": build_call(ELEMENT_COUNT // SIZE_RATIO),
        }
        large, small = measure_medians(
            variants, 3, synchronize=cupy.cuda.Device().synchronize
        ).values()
        action = bigsafe.events()[-1].action
        table.add_row(name, action, f"{1000 * large:.1f}", f"{SIZE_RATIO * small / large:.0%}")
        del variants
        cupy.get_default_memory_pool().free_all_blocks()
    Console().print(table)


if __name__ == "__main__":
    main()
