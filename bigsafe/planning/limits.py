"""The quantities that overflow, and the checks of an operand against their limits."""

import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from bigsafe.planning.calls import Call, Operand, Shape
from bigsafe.settings import INT32_MAX

GRID_MAX = 65_535
SMALL_SPAN = INT32_MAX // 16  # elements. It is within the limit in bytes too, for any type.
FLOAT32_EXACT = 2**24
FLOAT32_GRID = "elements under a float32 grid size"
INT16_PLANE = "span of a plane of 16-bit values"
BROADCAST_RANK = "axes under a broadcast whose rank arithmetic underflows"
ROW_TILES = "rows of an integer product"
PADDED_TILES = "elements of an integer factor, in whole tiles"
INTEGER_TILE = 128  # rows. CuPy maps these tiles to a grid axis of at most GRID_MAX.
INTEGER_ROWS = GRID_MAX * INTEGER_TILE
_BLOCK_THREADS = 256


class Limit(NamedTuple):
    measure: Callable[[Operand], int]
    bound: Callable[[Operand], int] | None = None  # None: the `limit` setting
    applies_to: Callable[[Call], Iterable[Operand]] = lambda call: call.operands
    safe_span: int = SMALL_SPAN  # No operand that spans this few elements passes `bound`.


def compute_float32_grid(elements: int) -> int:
    """Return the thread count of a grid of ceil(float(elements) / 256) blocks. It may be short."""
    (rounded,) = struct.unpack("f", struct.pack("f", elements))
    return -(-int(rounded) // _BLOCK_THREADS) * _BLOCK_THREADS


def _get_last_matrix(operand: Operand) -> Operand:
    return operand._replace(shape=operand.shape[-2:], strides=operand.strides[-2:])


def _compute_leading_dimension(operand: Operand) -> int:
    return max((stride for _, stride in _get_last_matrix(operand).nontrivial_axes), default=1)


def _compute_grid_extent(operand: Operand) -> int:
    """The batch and the channels or heads each map to a grid axis of at most GRID_MAX."""
    pairs = zip(operand.shape[:2], operand.axes[:2], strict=True)
    return max((n for n, label in pairs if label), default=1)


def _count_padded_elements(factor: Operand) -> int:
    """The kernel forms an offset for each row of a tile, even past the last row."""
    tile = INTEGER_TILE if factor.name == "a" else 2
    return -(-factor.shape[-2] // tile) * tile * factor.shape[-1]


def underflows_rank(left: Shape, right: Shape) -> bool:
    """Whether WebGPU counts more shared axes than the shorter operand has, and underflows."""
    short, long = sorted((left, right), key=len)
    return (
        len(long) - len(short) >= 2
        and long[len(long) - len(short) - 1 :] == (1, *short)
        and prod(short) % 4 == 0
        and short[-1] % 4 != 0
    )


def _find_underflowing_operand(call: Call) -> list[Operand]:
    shapes = [operand.shape for operand in call.inputs]
    underflows = len(shapes) == 2 and underflows_rank(*shapes)
    return [min(call.inputs, key=lambda operand: len(operand.shape))] if underflows else []


LIMITS = {
    "elements": Limit(lambda operand: operand.element_count),
    "dimension": Limit(lambda operand: max(operand.shape, default=1)),
    # Without gaps the span is the element count, which has its own limit.
    "span": Limit(lambda operand: operand.span if operand.span != operand.element_count else 0),
    "span in bytes": Limit(lambda operand: operand.span * operand.itemsize, lambda _: INT32_MAX),
    "leading dimension": Limit(_compute_leading_dimension),
    "leading dimension in bytes": Limit(
        lambda operand: _compute_leading_dimension(operand) * operand.itemsize, lambda _: INT32_MAX
    ),
    # A loop along the row adds its step before it tests the index.
    "row length": Limit(lambda operand: max(operand.shape, default=1), lambda _: 2**31 - 2**16),
    "grid size": Limit(_compute_grid_extent, lambda _: GRID_MAX, safe_span=GRID_MAX),
    "rows": Limit(
        lambda o: prod(n for n, label in zip(o.shape, o.axes, strict=True) if label),
        lambda _: 2**16,
        safe_span=2**16,
    ),
    ROW_TILES: Limit(lambda o: o.shape[-2], lambda _: INTEGER_ROWS, lambda call: call.outputs),
    PADDED_TILES: Limit(_count_padded_elements, lambda _: INT32_MAX, lambda call: call.inputs),
    FLOAT32_GRID: Limit(
        lambda operand: operand.element_count,
        lambda operand: compute_float32_grid(operand.element_count),
        lambda call: call.outputs,
        FLOAT32_EXACT,
    ),
    INT16_PLANE: Limit(
        lambda operand: _get_last_matrix(operand).span if operand.itemsize == 2 else 0,
        lambda _: 2**15,
        lambda call: (operand for operand in call.inputs if operand.name == "input"),
        2**15,
    ),
    BROADCAST_RANK: Limit(
        lambda operand: len(operand.shape), lambda _: 0, _find_underflowing_operand
    ),
}
DEFAULT_LIMITS = ("elements", "dimension", "span")


class LimitViolation(NamedTuple):
    operand: Operand
    quantity: str
    value: int
    bound: int


def _measure_quantity(operand: Operand, name: str, limit: int) -> LimitViolation:
    measure, bound, *_ = LIMITS[name]
    return LimitViolation(operand, name, measure(operand), bound(operand) if bound else limit)


def find_operand_violations(
    operand: Operand, limit: int, extra_limits: Iterable[str] = ()
) -> list[LimitViolation]:
    if not operand.element_count:
        return []
    quantities = (
        _measure_quantity(operand, name, limit) for name in (*DEFAULT_LIMITS, *extra_limits)
    )
    return [quantity for quantity in quantities if quantity.value > quantity.bound]


def find_nearest_limit(call: Call) -> LimitViolation | None:
    """Return the quantity closest to its real limit, among those that grow with the sizes."""
    quantities = (
        _measure_quantity(operand, name, INT32_MAX)
        for name in (*DEFAULT_LIMITS, *call.limits)
        if name not in (FLOAT32_GRID, BROADCAST_RANK)
        for operand in LIMITS[name].applies_to(call)
        if operand.element_count
    )
    return max(quantities, key=lambda quantity: quantity.value / quantity.bound, default=None)


@lru_cache(maxsize=1024)
def find_violations(call: Call, limit: int) -> tuple[LimitViolation, ...]:
    def list_extra_limits(operand: Operand) -> list[str]:
        return [name for name in call.limits if operand in LIMITS[name].applies_to(call)]

    return tuple(
        e for o in call.operands for e in find_operand_violations(o, limit, list_extra_limits(o))
    )
