"""A call as the core sees it: plain shapes and strides, with no runtime behind them."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

Shape = tuple[int, ...]
# For each axis, the label under which it may be split, or None if it must stay unsplit.
Axes = tuple[str | None, ...]


def compute_contiguous_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def get_element_strides(array: Any) -> Shape:
    """Convert the byte strides of a NumPy or CuPy `array` to elements."""
    return tuple(stride // array.itemsize for stride in array.strides)


class Operand(NamedTuple):
    name: str
    shape: Shape
    strides: Shape  # in elements
    itemsize: int
    axes: Axes

    @classmethod
    def create(
        cls,
        name: str,
        shape: Shape,
        itemsize: int,
        strides: Shape | None = None,
        axes: Axes | None = None,
    ) -> "Operand":
        """The operand is contiguous and unsplit unless `strides` and `axes` say otherwise."""
        return cls(
            name,
            shape,
            strides or compute_contiguous_strides(shape),
            itemsize,
            axes or (None,) * len(shape),
        )

    @property
    def element_count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.element_count * self.itemsize

    @property
    def nontrivial_axes(self) -> list[tuple[int, int]]:
        """The extent and stride of each axis whose extent is greater than 1."""
        return [(n, abs(s)) for n, s in zip(self.shape, self.strides, strict=True) if n > 1]

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((n - 1) * stride for n, stride in self.nontrivial_axes)

    @property
    def is_contiguous(self) -> bool:
        return self.nontrivial_axes == self.to_contiguous().nontrivial_axes

    def to_contiguous(self) -> "Operand":
        return self._replace(strides=compute_contiguous_strides(self.shape))

    def resize_axes(self, sizes: Mapping[str, int]) -> "Operand":
        """Return a view of this operand whose labelled axes have the lengths in `sizes`."""
        pairs = zip(self.axes, self.shape, strict=True)
        return self._replace(shape=tuple(sizes.get(label, n) if label else n for label, n in pairs))

    def get_slices(self, chunk: Mapping[str, slice]) -> tuple[slice, ...]:
        pairs = zip(self.axes, self.shape, strict=True)
        return tuple(chunk[label] if label else slice(0, n) for label, n in pairs)

    def __str__(self) -> str:
        strides = "" if self.is_contiguous else f" with strides {list(self.strides)}"
        return f"{self.name!r} {list(self.shape)}{strides}"


def parse_release(version: str) -> tuple[int, ...]:
    """Return the first three numbers of `version`, such as (2, 11, 0) for "2.11.0+cu130"."""
    release = re.match(r"[\d.]*", version)
    numbers = [int(part) for part in release[0].split(".") if part] if release else []
    return (*numbers, 0, 0, 0)[:3]


class Target(NamedTuple):
    """The library build and device that would run a call."""

    library: str
    version: str
    device: str

    def __str__(self) -> str:
        return f"{self.library} {self.version} on {self.device}"


class Call(NamedTuple):
    op: str
    target: Target
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    limits: tuple[str, ...] = ()  # names in `LIMITS` that apply in addition to the default ones
    variant: str = ""  # arguments that choose another kernel, such as a padding mode
    aliases: tuple[str, ...] = ()  # other names that the allow list may use
    node: str = ""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs
