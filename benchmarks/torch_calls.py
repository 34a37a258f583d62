"""The guard's overhead on a tiny torch call on the CPU."""

from collections.abc import Callable
from itertools import cycle

import torch
from rich.console import Console
from rich.table import Table
from torch.nn import functional

from benchmarks.timing import CALL_COLUMNS, build_variants, format_call_cells, measure_times
from benchmarks.torch_hooks import VARIANT_CONTEXTS, find_called_overloads

CALLS_PER_ROUND = 500
ROUNDS = 40


def measure_call(call: Callable[[], object]) -> list[str]:
    overload_names = find_called_overloads(call)
    times = measure_times(
        build_variants(call, call),
        ROUNDS,
        CALLS_PER_ROUND,
        get_context=lambda name: VARIANT_CONTEXTS[name](overload_names),
    )
    return format_call_cells(times)


def main() -> None:
    torch.set_num_threads(1)
    x, weight, heads = torch.ones(2, 8), torch.ones(8, 8), torch.ones(1, 2, 4, 8)
    # More layouts than the guard caches, all with the same amount of computation.
    storage = torch.ones(2**14)
    views = cycle(storage.as_strided((2, 8), (8 + n, 1)) for n in range(5000))
    calls = {
        "linear": lambda: functional.linear(x, weight),
        "linear, a new layout each call": lambda: functional.linear(next(views), weight),
        "layer_norm": lambda: functional.layer_norm(x, [8]),
        "softmax": lambda: x.softmax(1),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
        "cumsum": lambda: x.cumsum(1),
        "cumsum, a new layout each call": lambda: next(views).cumsum(1),
        "add, which is not hooked": lambda: x + x,
    }
    table = Table(*CALL_COLUMNS)
    for name, call in calls.items():
        table.add_row(name, *measure_call(call))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
