"""Interleaved timing, so that drift affects every variant equally."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from operator import sub, truediv

# A lowered limit disables evidence, so this one forces the repair of verified calls too.
FORCE_REPAIR_LIMIT = 2**31 - 2
Times = dict[str, list[float]]
Variants = Mapping[str, Callable[[], object]]


def measure_times(
    variants: Variants,
    rounds: int,
    calls: int = 1,
    synchronize: Callable[[], object] = lambda: None,
    get_context: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Times:
    """Return each variant's seconds per call in each round, after one warm-up round.

    Each variant is timed inside its context manager, between two device synchronizations.
    """
    times: Times = {name: [] for name in variants}
    order = list(variants)
    for _ in range(rounds + 1):
        for name in order:
            function = variants[name]
            with get_context(name):
                synchronize()
                start = time.perf_counter()
                for _ in range(calls):
                    function()
                synchronize()
                times[name].append((time.perf_counter() - start) / calls)
        order.append(order.pop(0))
    return {name: seconds[1:] for name, seconds in times.items()}


def measure_medians(
    variants: Variants,
    rounds: int,
    calls: int = 1,
    synchronize: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    times = measure_times(variants, rounds, calls, synchronize)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def format_ratio(times: Times, name: str) -> str:
    """Format the median over the rounds of `times[name] / times["unguarded"]`."""
    return f"{statistics.median(map(truediv, times[name], times['unguarded'])):.3f}"


CALL_COLUMNS = "Call", "Unguarded µs", "Control", "Guarded", "Added µs"


def format_call_cells(times: Times, calls: int = 1) -> list[str]:
    baseline = statistics.median(times["unguarded"]) / calls
    added = statistics.median(map(sub, times["guarded"], times["unguarded"])) / calls
    ratios = format_ratio(times, "control"), format_ratio(times, "guarded")
    return [f"{1e6 * baseline:.1f}", *ratios, f"{1e6 * added:.2f}"]


def build_variants(unguarded: Callable[[], object], guarded: Callable[[], object]) -> Variants:
    return {"unguarded": unguarded, "control": unguarded, "guarded": guarded}
