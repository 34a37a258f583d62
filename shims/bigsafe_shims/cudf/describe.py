"""Builds a `Call` from the arguments of a pylibcudf function.

A column cannot exceed 2^31 - 1 rows, so what overflows is always a count inside the kernel.
"""

from collections.abc import Callable, Mapping
from inspect import signature
from math import prod
from operator import index
from types import ModuleType
from typing import Any, NamedTuple

from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.settings import INT32_MAX

Arguments = Mapping[str, Any]
_PARTITION_BLOCK = 256
# Fewer partitions use blocks that are too long to overflow, and more do not fit shared memory.
_SHARED_MEMORY_PARTITIONS = range(1025, 12_289)
# The result for a row depends on the values in its window, and not on the window's offset.
_LOCAL_OPS = ("SUM", "PRODUCT", "MIN", "MAX", "COUNT_VALID", "COUNT_ALL", "MEAN", "VARIANCE", "STD")


def _compute_loop_index(row_count: int, arguments: Arguments) -> int:
    """There is one thread per row, and each adds the thread count to its index and tests it."""
    return 2 * row_count - 1


def _compute_table_size(row_count: int, arguments: Arguments) -> int:
    partitions = index(arguments["num_partitions"])
    block_count = -(-row_count // _PARTITION_BLOCK)
    return block_count * partitions if partitions in _SHARED_MEMORY_PARTITIONS else 0


def _compute_halo(plc: ModuleType, arguments: Arguments) -> int | None:
    sides = arguments["preceding_window"], arguments["following_window"]
    if isinstance(sides[0], plc.Column):
        return None
    is_local = plc.aggregation.Kind(arguments["agg"].kind()).name in _LOCAL_OPS
    return max(abs(index(side)) for side in sides) + 1 if is_local else None


class FunctionSpec(NamedTuple):
    module: str
    counter_name: str = "loop index"
    compute_count: Callable[[int, Arguments], int] = _compute_loop_index
    # Returns the extra rows that a chunk needs on each side, or None if the call cannot be split.
    compute_halo: Callable[[ModuleType, Arguments], int | None] = lambda plc, arguments: 0


FUNCTIONS = {
    "concatenate": FunctionSpec("concatenate", compute_halo=lambda plc, arguments: None),
    "binary_operation": FunctionSpec("binaryop"),
    "rolling_window": FunctionSpec("rolling", compute_halo=_compute_halo),
    "hash_partition": FunctionSpec("partitioning", "partition counters", _compute_table_size),
}


def get_parameter_names(plc: ModuleType, name: str) -> list[str]:
    """They differ between releases. A fused Cython function has them on its specializations."""
    function = getattr(getattr(plc, FUNCTIONS[name].module), name)
    variants = getattr(function, "__signatures__", None) or {name: function}
    return list(signature(next(iter(variants.values()))).parameters)


def get_row_counts(plc: ModuleType, arguments: Arguments) -> dict[str, int]:
    """Return the row count of each column and table in `arguments`."""
    return {
        name: value.size() if isinstance(value, plc.Column) else value.num_rows()
        for name, value in arguments.items()
        if isinstance(value, (plc.Column, plc.Table))
    }


def describe_call(
    plc: ModuleType, name: str, arguments: Arguments, target: Target, limit: int
) -> Call | None:
    """Return None for a call that is within `limit`, or that cuDF itself will reject."""
    function = FUNCTIONS[name]
    parts = arguments["objects"] if name == "concatenate" else ()
    lengths = get_row_counts(plc, {f"objects[{i}]": v for i, v in enumerate(parts)} or arguments)
    if not parts and len(set(lengths.values())) != 1:
        return None
    row_count = sum(lengths.values()) if parts else max(lengths.values())
    # Strings are copied by a loop over their bytes, where they have 32-bit offsets.
    nbytes = min(sum(_count_string_bytes(plc, value) for value in parts), INT32_MAX)
    count = function.compute_count(max(row_count, nbytes), arguments)
    if row_count > INT32_MAX or (row_count <= limit and count <= INT32_MAX):
        return None
    # No column exceeds a real limit, so the item size is irrelevant.
    axes = (None,) if parts else ("rows",)
    inputs = tuple(Operand.create(key, (n,), 1, axes=axes) for key, n in lengths.items())
    internal = [Operand.create(function.counter_name, (count,), 4)] if count > INT32_MAX else []
    outputs = (Operand.create("result", (row_count,), 1, axes=axes), *internal)
    aliases = (f"pylibcudf.{function.module}.{name}",)
    return Call(f"cudf.{name}", target, inputs, outputs, (), "strings" * bool(nbytes), aliases)


def _count_string_bytes(plc: ModuleType, value: Any) -> int:
    """Return an upper bound on the bytes of any string column. A slice counts as its parent."""
    if isinstance(value, plc.Table):
        return max((_count_string_bytes(plc, column) for column in value.columns()), default=0)
    if not isinstance(value, plc.Column) or value.type().id() != plc.TypeId.STRING:
        return 0
    data = value.data()
    if data is None or hasattr(data, "size"):  # The array interface can pin a spillable buffer.
        return int(getattr(data, "size", 0))
    return int(prod(data.__cuda_array_interface__["shape"]))
