"""Compiles and launches kernels. Importing this module imports CuPy."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np

from bigsafe.planning.calls import Shape

_SOURCE_DIRECTORY = Path(__file__).parent
_MAX_GRID_BLOCKS = 2**31 - 1
# A scalar, or the fields of a struct. Each is 64 bits wide.
Argument = int | float | Sequence[int]
# Takes the task count, then each `Argument`, and launches on CuPy's current stream.
Kernel = Callable[..., None]


def get_kernel(file_name: str, instance: str, block_size: int, cluster_size: int = 1) -> Kernel:
    """Return the template instantiation `instance`, compiled for CuPy's current device."""
    return _compile_kernel(file_name, instance, block_size, cluster_size, cupy.cuda.get_device_id())


@cache
def _compile_kernel(
    file_name: str, instance: str, block_size: int, cluster_size: int, device_id: int
) -> Kernel:
    sources = ((_SOURCE_DIRECTORY / name).read_text("utf-8") for name in ("common.cuh", file_name))
    options = "--std=c++17", f"-DCLUSTERED={int(cluster_size > 1)}"
    module = cupy.RawModule(code="\n".join(sources), options=options, name_expressions=[instance])
    function = module.get_function(instance).kernel

    def launch_kernel(task_count: int, *arguments: Argument) -> None:
        if block_count := min(task_count, _MAX_GRID_BLOCKS // cluster_size) * cluster_size:
            function((block_count,), (block_size,), tuple(map(_encode_argument, arguments)))

    return launch_kernel


def _encode_argument(argument: Argument) -> np.generic | np.ndarray:
    if isinstance(argument, float):
        return np.float64(argument)
    if not isinstance(argument, Sequence):
        return np.int64(argument)
    fields = struct.pack(f"{len(argument)}Q", *(field % 2**64 for field in argument))
    return np.frombuffer(fields, f"V{len(fields)}")


def build_shape_divider(shape: Shape) -> list[int]:
    """Return the fields of a ``ShapeDivider``: the extents, their magic numbers and shifts."""
    shifts = [(n - 1).bit_length() for n in shape]
    magic = [(2**shift - n << 64) // n + 1 for n, shift in zip(shape, shifts, strict=True)]
    return [*shape, *magic, *shifts]


@contextmanager
def use_stream(device_id: int, stream: int) -> Iterator[None]:
    """Make another library's device and stream CuPy's current ones."""
    handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
    with cupy.cuda.Device(device_id), cupy.cuda.Stream.from_external(handle):
        yield
