"""A strided view of device memory, the kernels' operand type."""

from math import prod
from typing import Any, NamedTuple, Self

from bigsafe.planning.calls import Shape, compute_contiguous_strides, get_element_strides

FLOAT_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_INTEGER_ITEMSIZES = {f"{kind}{8 * n}": n for kind in ("int", "uint") for n in (1, 2, 4, 8)}
ITEMSIZES = FLOAT_ITEMSIZES | _INTEGER_ITEMSIZES | {"bool": 1, "bits128": 16}
# By itemsize, the dtype in which any other is copied bit for bit.
_BIT_DTYPES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "bits128"}
VECTOR_BYTES = 16


class View(NamedTuple):
    pointer: int
    shape: Shape
    strides: Shape  # in elements
    dtype: str

    @classmethod
    def from_array(cls, cupy_array: Any, bits: bool = False) -> Self:
        dtype = _BIT_DTYPES[cupy_array.itemsize] if bits else cupy_array.dtype.name
        return cls(cupy_array.data.ptr, cupy_array.shape, get_element_strides(cupy_array), dtype)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == compute_contiguous_strides(self.shape)

    @property
    def address_range(self) -> tuple[int, int]:
        offsets = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        begin, end = sum(o for o in offsets if o < 0), 1 + sum(o for o in offsets if o > 0)
        return self.pointer + begin * self.itemsize, self.pointer + end * self.itemsize

    def as_bits(self) -> Self:
        return self._replace(dtype=_BIT_DTYPES[self.itemsize])

    def broadcast_to(self, shape: Shape) -> Self:
        strides = (s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *strides))

    def get_subview(self, slices: tuple[slice, ...]) -> Self:
        offset = sum(s.start * stride for s, stride in zip(slices, self.strides, strict=True))
        shape = tuple(s.stop - s.start for s in slices)
        return self._replace(pointer=self.pointer + offset * self.itemsize, shape=shape)


def get_opmath_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"
