"""Runs a GEMM in tiles: in place if their spans are within the limit, or else on copies."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from bigsafe import policy, settings
from bigsafe.kernels.view import ITEMSIZES, VECTOR_BYTES, View
from bigsafe.planning import planner
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.planner import ChunkPlan
from bigsafe.planning.split_rules import GEMM

from .describe import BFLOAT16, COMPLEX64, COMPLEX128, DTYPES, FLOAT16, FLOAT32, Gemm

_HALF_COMPUTE_TYPES = (FLOAT16, 64, 65)  # CUBLAS_COMPUTE_16F and CUBLAS_COMPUTE_16F_PEDANTIC
_COMPLEX_DTYPES = {COMPLEX64: "complex64", COMPLEX128: "complex128"}
_POINTER_MODE_DEVICE = 1
# A tile with fewer rows leaves much of the device idle, and a contiguous copy is faster.
_MIN_TILE_ROWS = 1024
_MAX_ROW_LENGTH = 2**26  # As a leading dimension, it is within the byte limit for any dtype.
_MIN_PADDED_ROW_LENGTH = 64


class Library(NamedTuple):
    """The unguarded bindings of one package."""

    gemm: Callable[..., object]
    strided_gemm: Callable[..., object]
    get_version: Callable[[int], int]
    get_pointer_mode: Callable[[int], int]
    get_stream: Callable[[int], int] | None  # None if the calls use CuPy's current stream


def find_repair(library: Library, gemms: list[Gemm]) -> policy.Repair | None:
    planned, limit = [], settings.get_settings().limit
    for gemm in gemms:
        a, b, c = gemm.describe_operands()
        call = Call("", Target("", "", ""), (a, b), (c,), GEMM.limits)
        plan = _plan_large_tiles(call, limit) or planner.plan_chunks(
            call, limit, 2 * planner.CHUNK_BYTES
        )
        if plan is None:
            return None
        copied_tiles = _list_copied_tiles(call, plan.sizes, limit)
        needs_cupy = gemm.pointer_count or plan.summed_labels or copied_tiles
        if needs_cupy and (not find_spec("cupy") or _is_capturing(library, gemm.handle)):
            return None
        planned.append((gemm, call, plan, needs_cupy))

    def run_tiles() -> None:
        for gemm, call, plan, needs_cupy in planned:
            with _use_handle_stream(library, gemm.handle) if needs_cupy else nullcontext():
                _TiledGemm(library, gemm, call, plan, limit).run_products()

    return policy.Repair("chunked", run_tiles)


def _fits_in_place(tile: Operand, limit: int) -> bool:
    has_unit_stride = tile.shape[-1] <= 1 or tile.strides[-1] == 1
    return has_unit_stride and planner.fits_in_place(tile, limit, GEMM.limits)


@lru_cache(maxsize=256)
def _plan_large_tiles(call: Call, limit: int) -> ChunkPlan | None:
    """Split only as `limit` requires. Return None if the copies then exceed the memory budget."""
    plan = planner.plan_chunks(call, limit, planner.UNLIMITED_BYTES)
    if plan is None or plan.summed_labels or plan.sizes["k"] > _MAX_ROW_LENGTH:
        return None
    sizes = {label: min(size, _MAX_ROW_LENGTH) for label, size in plan.sizes.items()}
    for operand in call.operands:
        candidate = dict(sizes)
        for label, min_size in zip(operand.axes, (1, _MIN_TILE_ROWS), strict=False):
            while label and label != "k" and candidate[label] > min_size:
                if _fits_in_place(operand.resize_axes(candidate), limit):
                    break
                candidate[label] = planner.round_down_to_power_of_two(candidate[label])
        sizes = candidate if _fits_in_place(operand.resize_axes(candidate), limit) else sizes
    copy_bytes = sum(tile.nbytes for tile in _list_copied_tiles(call, sizes, limit))
    return plan._replace(sizes=sizes) if copy_bytes <= 3 * planner.CHUNK_BYTES else None


def _list_copied_tiles(call: Call, sizes: planner.Sizes, limit: int) -> list[Operand]:
    tiles = (operand.resize_axes(sizes) for operand in call.operands)
    return [tile for tile in tiles if not _fits_in_place(tile, limit)]


def _is_capturing(library: Library, handle: int) -> bool:
    """The replays of a CUDA graph would write to scratch memory that has been freed."""
    import cupy

    stream = library.get_stream and library.get_stream(handle)
    return bool(stream and cupy.cuda.runtime.streamIsCapturing(stream))


def _use_handle_stream(library: Library, handle: int) -> AbstractContextManager[None]:
    import cupy

    from bigsafe.kernels.launch import use_stream

    if library.get_stream is None:
        return nullcontext()
    return use_stream(cupy.cuda.get_device_id(), library.get_stream(handle))


def _iterate_products(gemm: Gemm) -> Iterator[list[View]]:
    """Yield A, B and C of each product. A vector with a negative increment starts at its end."""
    count = gemm.pointer_count
    arrays = [_read_pointers(m.pointer, count) if count else [m.pointer] for m in gemm.matrices]
    for pointers in zip(*arrays, strict=True):
        yield [
            m._replace(pointer=pointer - min(m.strides[2], 0) * (m.shape[2] - 1) * m.itemsize)
            for m, pointer in zip(gemm.matrices, pointers, strict=True)
        ]


def _read_pointers(address: int, count: int) -> list[int]:
    import cupy

    memory = cupy.cuda.UnownedMemory(address, 8 * count, None, cupy.cuda.get_device_id())
    return list(cupy.ndarray(count, np.uint64, cupy.cuda.MemoryPointer(memory, 0)).tolist())


class _TiledGemm:
    def __init__(
        self, library: Library, gemm: Gemm, call: Call, plan: ChunkPlan, limit: int
    ) -> None:
        self.library, self.gemm, self.plan, self.limit = library, gemm, plan, limit
        self.operands = call.operands
        self.buffers: dict[int, Any] = {}  # CuPy allocations, by operand index
        self.buffered_tiles: dict[int, View] = {}  # the tile that was last copied to each buffer
        scalar_type = gemm.data_types[2]
        if scalar_type in (FLOAT16, BFLOAT16) and gemm.compute_type not in _HALF_COMPUTE_TYPES:
            scalar_type = FLOAT32
        # A partial sum must not be rounded to half precision.
        self.data_types = (
            *gemm.data_types[:2],
            scalar_type if plan.summed_labels else gemm.data_types[2],
        )
        self.one = np.ones(1, _COMPLEX_DTYPES.get(scalar_type, DTYPES[scalar_type]))
        self.has_host_scalars = library.get_pointer_mode(gemm.handle) != _POINTER_MODE_DEVICE
        self.reads_c = not self.has_host_scalars or bool(
            np.frombuffer(ctypes.string_at(gemm.beta, self.one.nbytes), self.one.dtype)[0]
        )

    @cached_property
    def _address_of_one(self) -> int:
        if self.has_host_scalars:
            return self.one.ctypes.data
        import cupy

        self.device_one = cupy.ones(1, self.one.dtype).data
        return int(self.device_one.ptr)

    def run_products(self) -> None:
        for matrices in _iterate_products(self.gemm):
            for group in self.plan.iterate_groups():
                c = matrices[2].get_subview(self.operands[2].get_slices(group[0]))
                accumulator = self._stage_tile(2, c, self.reads_c)
                for index, chunk in enumerate(group):
                    a, b = (
                        self._stage_tile(
                            i, matrices[i].get_subview(self.operands[i].get_slices(chunk))
                        )
                        for i in (0, 1)
                    )
                    beta = self._address_of_one if index else self.gemm.beta
                    self._launch_gemm(planner.get_chunk_sizes(chunk), (a, b, accumulator), beta)
                if accumulator.pointer != c.pointer:
                    _copy_tile(c, accumulator)

    def _stage_tile(self, index: int, tile: View, is_read: bool = True) -> View:
        """Return `tile` of operand `index`, or a row-major copy in the dtype of the launch."""
        operand, dtype = self.operands[index], DTYPES[self.data_types[index]]
        batch, rows, columns = tile.shape
        # Aligned rows are faster, and int8 rows must be a multiple of 4 bytes apart.
        alignment_bytes = VECTOR_BYTES if columns >= _MIN_PADDED_ROW_LENGTH else 4
        alignment = max(alignment_bytes // ITEMSIZES[dtype], 1)
        ld = -(-max(columns, 1) // alignment) * alignment
        if dtype == tile.dtype and _fits_in_place(operand._replace(shape=tile.shape), self.limit):
            # The stride of a single row is unused, yet cuBLAS still computes offsets from it.
            return tile if rows > 1 else tile._replace(strides=(tile.strides[0], ld, 1))
        if index not in self.buffers:  # The first tile is the largest.
            import cupy

            self.buffers[index] = cupy.cuda.alloc(batch * rows * ld * ITEMSIZES[dtype])
        copy = View(self.buffers[index].ptr, tile.shape, (rows * ld, ld, 1), dtype)
        if is_read and (index == 2 or self.buffered_tiles.get(index) != tile):
            _copy_tile(copy, tile)
            self.buffered_tiles[index] = tile
        return copy

    def _launch_gemm(self, sizes: planner.Sizes, tiles: tuple[View, ...], beta: int) -> None:
        gemm, batch = self.gemm, tiles[2].shape[0]
        a, b, c = (
            (tile.pointer, data_type, tile.strides[1], tile.strides[0] * (tile.shape[0] > 1))
            for tile, data_type in zip(tiles, self.data_types, strict=True)
        )
        head = gemm.handle, *gemm.transposes, sizes["m"], sizes["n"], sizes["k"], gemm.alpha
        tail = gemm.compute_type, gemm.algorithm
        if batch > 1:
            self.library.strided_gemm(*head, *a, *b, beta, *c, batch, *tail)
        else:
            self.library.gemm(*head, *a[:3], *b[:3], beta, *c[:3], *tail)


def _copy_tile(out: View, source: View) -> None:
    from bigsafe.kernels.elementwise import copy_view

    copy_view(out, source)
