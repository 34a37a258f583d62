"""One handle type for feeds and outputs: arrays, OrtValues and raw pointers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper

from bigsafe.planning.calls import Shape

type Session = onnxruntime.InferenceSession
type RunOptions = onnxruntime.RunOptions | None


class Device(NamedTuple):
    kind: str = "cpu"
    device_id: int = 0


HOST = Device()
# The types whose elements are byte-addressable.
ADDRESSABLE_TYPES = set(range(TensorProto.FLOAT, TensorProto.FLOAT8E5M2FNUZ + 1)) - {
    TensorProto.STRING
}


@dataclass(frozen=True, eq=False)
class Buffer:
    """Contiguous memory on `device`, or a NumPy array with any strides."""

    shape: Shape
    dtype: int
    device: Device = HOST
    pointer: int = 0
    owner: Any = None

    @classmethod
    def from_value(cls, value: Any, dtype: int = TensorProto.UNDEFINED) -> "Buffer":
        """`value` is an array, an OrtValue, or nested lists to convert to `dtype`."""
        if isinstance(value, Buffer):
            return value
        if hasattr(value, "device_name"):
            kind = value.device_name().lower()
            device = Device(kind, value.__dlpack_device__()[1] if kind == "cuda" else 0)
            return cls(tuple(value.shape()), value.element_type(), device, value.data_ptr(), value)
        if not isinstance(value, np.ndarray):
            value = np.asarray(value, helper.tensor_dtype_to_np_dtype(dtype) if dtype else None)
        return cls(value.shape, to_onnx_type(value.dtype), HOST, value.ctypes.data, value)

    def ensure_allocated(self) -> "Buffer":
        if self.pointer:
            return self
        # Allocated by the runtime, because a binding does not keep an array alive.
        allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
        return Buffer.from_value(allocate(self.shape, self.dtype, *self.device))

    @property
    def itemsize(self) -> int:
        return helper.tensor_dtype_to_np_dtype(self.dtype).itemsize

    def reshape(self, shape: Shape) -> "Buffer":
        if shape == self.shape:
            return self
        if isinstance(self.owner, np.ndarray):
            return replace(Buffer.from_value(self.owner.reshape(shape)), dtype=self.dtype)
        return replace(self, shape=shape, owner=[self.owner])

    def item(self, index: int) -> object:
        return np.asarray(self).item(index)

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        if isinstance(self.owner, np.ndarray):
            return self.owner
        if self.device != HOST:
            if not hasattr(self.owner, "numpy"):
                raise ValueError("a size depends on a feed that is bound by device pointer")
            return np.asarray(self.owner.numpy())
        np_dtype = helper.tensor_dtype_to_np_dtype(self.dtype)
        if not (nbytes := prod(self.shape) * np_dtype.itemsize):
            return np.empty(self.shape, np_dtype)
        layout = {"data": (self.pointer, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        memory = SimpleNamespace(__array_interface__=layout, owner=self.owner)
        return np.asarray(memory).view(np_dtype).reshape(self.shape)


Buffers = Mapping[str, Buffer]
Destination = Buffer | Device  # An output's buffer, or the device on which to allocate it.
Destinations = Mapping[str, Destination]


def to_onnx_type(dtype: DTypeLike | int) -> int:
    """`dtype` is a NumPy type, or already a `TensorProto` data type."""
    if isinstance(dtype, int):
        return dtype
    if np.dtype(dtype).kind in "OSU":
        return TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
