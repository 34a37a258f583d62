"""A runtime-independent description of a launch: its integers and its operands' sizes."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from bigsafe import settings
from bigsafe.planning.calls import Operand, Shape

# Indices in `Launch.inputs`: three grid sizes, three block sizes, then the arguments.
GRID_START, BLOCK_START, ARGUMENT_START = 0, 3, 6


class Buffer(NamedTuple):
    """An operand's sizes in bytes. A view's pointer may be used to address all of `allocation`."""

    span: int
    allocation: int
    itemsize: int


@lru_cache(maxsize=1024)
def describe_operand(
    name: str, shape: Shape, strides: Shape, itemsize: int, allocation: int
) -> tuple[Operand, Buffer]:
    operand = Operand.create(name, tuple(shape), itemsize, strides)
    span = operand.span * itemsize if operand.element_count else 0
    return operand, Buffer(span, max(span, allocation), itemsize)


Input = int | range | Buffer | None  # None: neither an integer nor an operand of known size


class Launch(NamedTuple):
    inputs: tuple[Input, ...]
    limit: int

    @property
    def buffers(self) -> list[Buffer]:
        return [value for value in self.inputs if isinstance(value, Buffer)]

    @property
    def thread_count(self) -> int:
        sizes = (n[-1] if isinstance(n, range) else n for n in self.inputs[:ARGUMENT_START])
        return prod(n for n in sizes if isinstance(n, int))

    @property
    def max_index(self) -> int:
        return max([self.thread_count, *(b.allocation // b.itemsize for b in self.buffers)])

    @property
    def is_small(self) -> bool:
        return max([self.thread_count, *(b.allocation for b in self.buffers)]) <= self.limit // 2

    @property
    def size_class(self) -> "Launch":
        """A launch that covers all launches whose inputs have the same bit lengths."""
        return Launch(tuple(map(_round_input, self.inputs)), self.limit)


def is_large(size: float) -> bool:
    """`size` counts bytes or threads. An index plus a step can overflow from half the limit."""
    return size > settings.min_configured_limit // 2 and size > settings.get_settings().limit // 2


@lru_cache(maxsize=4096)
def _round_input(value: Input) -> Input:
    if isinstance(value, int):
        power = 1 << value.bit_length()
        return range(power // 2, power) if value >= 0 else range(1 - power, 1 - power // 2)
    if isinstance(value, Buffer):
        span, allocation, itemsize = value
        return Buffer(1 << span.bit_length(), 1 << allocation.bit_length(), itemsize)
    return value
