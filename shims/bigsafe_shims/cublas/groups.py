"""Expands a grouped GEMM into one batched GEMM per group."""

import ctypes
from operator import index
from typing import Any

import numpy as np

from .describe import FLOAT64, Arguments

_POINTER_BYTES = 8
_PER_GROUP_PARAMETERS = "transa", "transb", "m", "n", "k", "lda", "ldb", "ldc"


def expand_groups(name: str, args: dict[str, Any]) -> list[Arguments]:
    """A list of scalars is replaced in `args` by an array, so `args` must outlive the result."""
    count = index(args["groupcount"])

    def read_integers(key: str) -> list[int]:
        values = args[key]
        if isinstance(values, int):  # The binding takes a sequence, or its address.
            is_int64 = name.endswith("_64") and not key.startswith("trans")
            values = ((ctypes.c_int64 if is_int64 else ctypes.c_int32) * count).from_address(values)
        return [index(values[group]) for group in range(count)]

    per_group = {key: read_integers(f"{key}array") for key in _PER_GROUP_PARAMETERS}
    shared = {key: index(value) for key, value in args.items() if key.endswith(("type", "handle"))}
    dtype = np.dtype("float64" if name[0] == "d" or shared.get("ctype") == FLOAT64 else "float32")

    def get_address(key: str) -> int:
        if isinstance(args[key], int):
            return index(args[key])
        args[key] = np.ascontiguousarray(args[key], dtype)
        return index(args[key].ctypes.data)

    addresses = {key: get_address(f"{key}array") for key in ("alpha", "beta")}
    groups, offset = list[Arguments](), 0
    for group, size in enumerate(read_integers("groupsize")):
        sizes = {key: values[group] for key, values in per_group.items()} | {"batchcount": size}
        scalars = {key: address + group * dtype.itemsize for key, address in addresses.items()}
        pointer_arrays = {f"{x}array": index(args[f"{x}array"]) + offset for x in "abc"}
        groups += [shared | sizes | scalars | pointer_arrays] if size else []
        offset += size * _POINTER_BYTES
    return groups
