"""Runs a row-wise pylibcudf call in chunks, and concatenates the results."""

from collections.abc import Callable
from itertools import chain, pairwise
from types import ModuleType
from typing import Any

from bigsafe.planning import planner
from bigsafe.planning.calls import Call

from .describe import Arguments, get_row_counts

Launch = Callable[..., Any]


def plan_chunks(call: Call, halo: int, max_rows: int) -> list[slice] | None:
    """Return row ranges that have at most `max_rows` rows, including `halo` on each side."""
    row_count = call.outputs[0].shape[0]
    halos = tuple(planner.Halo(o.name, "rows", 1, 2 * halo + 1, row_count) for o in call.inputs)
    # All results are kept until the concatenation, so smaller chunks would save no memory.
    result_only = call._replace(outputs=call.outputs[:1])
    plan = planner.plan_chunks(result_only, max_rows, planner.UNLIMITED_BYTES, halos)
    # With a halo that is longer than a chunk, most of the work would be redundant.
    return plan.list_slices("rows") if plan and halo <= plan.sizes["rows"] <= max_rows else None


def run_chunked(
    plc: ModuleType,
    launch: Launch,
    concatenate: Launch,
    arguments: Arguments,
    chunks: list[slice],
    halo: int,
) -> Any:
    # Every step uses the stream and the memory resource of the original call.
    resources = {key: arguments[key] for key in ("stream", "mr") if arguments.get(key) is not None}
    stream = {"stream": resources["stream"]} if "stream" in resources else {}

    def slice_rows(value: Any, *bounds: int) -> list[Any]:
        return list(plc.copying.slice(value, list(bounds), **stream))

    row_counts = get_row_counts(plc, arguments)
    results = []
    for chunk in chunks:
        start, stop = max(chunk.start - halo, 0), min(chunk.stop + halo, chunks[-1].stop)
        inputs = {key: slice_rows(arguments[key], start, stop)[0] for key in row_counts}
        result = launch({**arguments, **inputs})
        bounds = chunk.start - start, chunk.stop - start
        results.append(slice_rows(result, *bounds)[0] if halo else result)
    if not isinstance(results[0], tuple):
        return concatenate(results, **resources)

    # Each result is a table, and the rows at which its partitions start.
    partitions = []
    for table, starts in results:
        partitions.append(slice_rows(table, *chain(*pairwise([*starts, table.num_rows()]))))
    in_order = list(chain(*zip(*partitions, strict=True)))
    offsets = [sum(column) for column in zip(*(starts for _, starts in results), strict=True)]
    return concatenate(in_order, **resources), offsets
