"""Reads and writes slices of buffers, with NumPy on the host and CuPy on a CUDA device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from onnx import helper

from bigsafe.planning.calls import Shape
from bigsafe.planning.tiling import Slices
from bigsafe.tiled_math import Array

from .buffers import HOST, Buffer, Buffers, Destinations, Device, RunOptions, Session

_DEVICE_ALIGNMENT = 16
_SCRATCH_CACHE_BYTES = 2**26
_pools: dict[Device, Any] = {}


@cache
def has_array_library(device: Device) -> bool:
    return device == HOST or (device.kind == "cuda" and find_spec("cupy") is not None)


def get_namespace(device: Device) -> Any:
    if device == HOST:
        return np
    import cupy

    return cupy


def _get_pool(device: Device) -> Any:
    """Separate from the user's pool. A device allocation takes longer than a small chunk."""
    if device not in _pools:
        _pools.setdefault(device, get_namespace(device).cuda.MemoryPool())
    return _pools[device]


def allocate_scratch(shape: Shape, dtype: int, device: Device) -> Buffer:
    """Allocate memory that is never returned to the user."""
    buffer = Buffer(shape, dtype, device)
    if device == HOST or not has_array_library(device):
        return buffer.ensure_allocated()
    with get_namespace(device).cuda.Device(device.device_id):
        block = _get_pool(device).malloc(prod(shape) * buffer.itemsize)
    return Buffer(shape, dtype, device, block.ptr, [block])


def release_scratch() -> None:
    """Free the unused blocks of each pool, so that the runtime can allocate them."""
    for device, pool in list(_pools.items()):
        with get_namespace(device).cuda.Device(device.device_id):
            if pool.free_bytes() > _SCRATCH_CACHE_BYTES:
                pool.free_all_blocks()


@contextmanager
def use_device(device: Device) -> Iterator[None]:
    """Synchronizes on entry and exit, because the runtime uses its own streams."""
    if device == HOST:
        with np.errstate(all="ignore"):
            yield
        return
    cuda = get_namespace(device).cuda
    with cuda.Device(device.device_id) as current, cuda.using_allocator(_get_pool(device).malloc):
        current.synchronize()
        yield
        current.synchronize()


def as_array(buffer: Buffer, as_bits: bool = False) -> Array:
    """Return a view of `buffer`. With `as_bits` it is unsigned, so any type can be copied."""
    dtype = helper.tensor_dtype_to_np_dtype(buffer.dtype)
    dtype = np.dtype(f"u{dtype.itemsize}") if as_bits and dtype.itemsize <= 8 else dtype
    if buffer.device == HOST:
        return np.asarray(buffer).view(dtype)
    cupy, nbytes = get_namespace(buffer.device), prod(buffer.shape) * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(buffer.pointer, nbytes, buffer, buffer.device.device_id)
    return cupy.ndarray(buffer.shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def get_tile_shape(slices: Slices) -> Shape:
    return tuple(span.stop - span.start for span in slices)


class BufferSlice(NamedTuple):
    buffer: Buffer
    slices: Slices

    @classmethod
    def from_buffer(cls, buffer: Buffer) -> "BufferSlice":
        return cls(buffer, tuple(slice(0, n) for n in buffer.shape))

    @property
    def shape(self) -> Shape:
        return get_tile_shape(self.slices)

    def _as_array(self) -> Array:
        return as_array(self.buffer, as_bits=True)[(*self.slices, ...)]

    def as_buffer(self) -> Buffer | None:
        """Return a buffer that aliases this slice, if it is contiguous and aligned."""
        buffer, shape = self.buffer, self.shape
        if buffer.device == HOST:
            view = self._as_array()
            if not (view.flags.c_contiguous and view.flags.aligned):
                return None
            return Buffer(shape, buffer.dtype, HOST, view.ctypes.data, [view])
        first = last = 0
        for span, length in zip(self.slices, buffer.shape, strict=True):
            first, last = first * length + span.start, last * length + span.stop - 1
        offset = first * buffer.itemsize
        if offset % _DEVICE_ALIGNMENT or 0 < prod(shape) != last - first + 1:
            return None
        return Buffer(shape, buffer.dtype, buffer.device, buffer.pointer + offset, [buffer])

    def to_contiguous(self, device: Device | None = None) -> Buffer:
        if device in (None, self.buffer.device) and (buffer := self.as_buffer()):
            return buffer
        buffer = allocate_scratch(self.shape, self.buffer.dtype, device or self.buffer.device)
        BufferSlice.from_buffer(buffer).copy_from(self)
        return buffer

    def copy_from(self, source: "BufferSlice") -> None:
        if not prod(self.shape):
            return
        device, source_device = self.buffer.device, source.buffer.device
        with use_device(source_device if device == HOST else device):
            target, values = self._as_array(), source._as_array()
            if (device == HOST) == (source_device == HOST):
                target[...] = values
            elif device == HOST and target.flags.c_contiguous:
                values.get(out=target)
            elif device == HOST:
                target[...] = values.get()
            elif target.flags.c_contiguous:
                target.set(np.asarray(values, order="C"))
            else:
                target[...] = get_namespace(device).asarray(values)


def to_contiguous(buffer: Buffer, device: Device | None = None) -> Buffer:
    return BufferSlice.from_buffer(buffer).to_contiguous(device)


def copy_buffer(target: Buffer, source: Buffer) -> None:
    BufferSlice.from_buffer(target).copy_from(BufferSlice.from_buffer(source))


@cache
def _get_ort_device(device: Device) -> object:
    return onnxruntime.OrtDevice.make(*device)._get_c_device()


def run_with_binding(
    session: Session, inputs: Buffers, outputs: Destinations, options: RunOptions
) -> dict[str, Buffer]:
    binding = onnxruntime.IOBinding(session)
    # The device idles between two runs, so bypass the Python wrappers.
    native = binding._iobinding
    for bind, targets in ((native.bind_input, inputs), (native.bind_output, outputs)):
        for name, target in targets.items():
            if isinstance(target, Device):
                bind(name, _get_ort_device(target))
            else:  # An empty buffer may have a null pointer, which the runtime rejects.
                address = target.pointer or _DEVICE_ALIGNMENT
                bind(name, _get_ort_device(target.device), target.dtype, target.shape, address)
    binding.synchronize_inputs()
    session._sess.run_with_iobinding(native, options)
    binding.synchronize_outputs()
    if all(isinstance(output, Buffer) for output in outputs.values()):
        return dict(outputs)  # type: ignore[arg-type]
    return {
        name: Buffer.from_value(value) if isinstance(output, Device) else output
        for (name, output), value in zip(outputs.items(), binding.get_outputs(), strict=True)
    }
