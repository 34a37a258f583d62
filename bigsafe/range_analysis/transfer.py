"""The abstract value of the range analysis, and each op's transfer function."""

from typing import NamedTuple

from bigsafe.range_analysis.intervals import (
    ARITHMETIC,
    LOGIC,
    Interval,
    compute_hull,
    get_magnitude,
)
from bigsafe.range_analysis.ir import BOUND_OPS, READ_OPS, Node

INFINITY = 2**80
_MAX_SMALL_STEP = 64  # No thread runs enough iterations to count to 2^31 in such steps.


class Range(NamedTuple):
    bounds: Interval
    is_unbounded: bool = False  # `bounds` is only a sample of the possible values.
    is_loaded: bool = False  # The value depends on memory contents.
    is_hash: bool = False  # It appears to overflow intentionally.
    is_int32_result: bool = False  # Its register may hold only its low bits.
    has_unbounded_growth: bool = False  # from 32-bit arithmetic other than a small increment
    max_static_term: int = 0  # the largest of its 32-bit terms that are not loaded

    @property
    def constant(self) -> int | None:
        return None if self.is_unbounded or self.bounds[0] != self.bounds[1] else self.bounds[0]

    @property
    def signed_magnitude(self) -> int:
        return max(~self.bounds[0], self.bounds[1])  # Two's complement has one more negative value.

    @property
    def is_dynamic(self) -> bool:
        return self.is_unbounded or self.is_loaded


UNKNOWN = Range((0, 1), is_unbounded=True, is_loaded=True)


def join_ranges(ranges: list[Range]) -> Range:
    bounds, *flags, terms = zip(*(ranges or [UNKNOWN]), strict=True)
    return Range._make((compute_hull(*bounds), *map(any, flags), max(terms)))


def apply_op(node: Node, input_ranges: list[Range]) -> Range:
    op, a, b = node.op, input_ranges[0], input_ranges[-1]
    lo, hi = a.bounds
    if op in READ_OPS:
        if a.is_hash:
            return UNKNOWN
        if op == "signed" or lo >= 0:
            return a
        # If the range spans zero, a comparison is assumed to reject its negative values.
        return a._replace(bounds=(lo + 2**32, hi + 2**32) if hi < 0 else (0, hi))
    if op in LOGIC:
        is_unknown = a.is_unbounded or b.is_unbounded or a.is_hash or b.is_hash
        bounds = (0, 1) if is_unknown else LOGIC[op](a.bounds, b.bounds)
        return Range(bounds, is_loaded=a.is_loaded or b.is_loaded)
    if op == "not":
        return a._replace(bounds=(1 - hi, 1 - lo))
    if op == "index":
        return Range((0, max(hi - 1, 0)))
    if op == "trip_count":
        start, stop, step = input_ranges
        distance = get_magnitude(ARITHMETIC["sub"](stop.bounds, start.bounds))
        min_step = max(step.bounds[0], -step.bounds[1], 1)
        return Range((0, distance // min_step), start.is_unbounded or stop.is_unbounded)
    return _apply_bound(node, a, b) if op in BOUND_OPS else _apply_arithmetic(node, a, b)


def _apply_arithmetic(node: Node, a: Range, b: Range) -> Range:
    op, bounds = node.op, ARITHMETIC[node.op](a.bounds, b.bounds)
    result = join_ranges([a, b])._replace(bounds=bounds)
    if cap := _get_result_cap(node, a, b):
        is_loaded = result.is_loaded or result.is_hash
        return Range(cap if result.is_unbounded else bounds, is_loaded=is_loaded)
    if get_magnitude(bounds) > INFINITY**2:  # Rounds of a hash would produce ever longer integers.
        result = result._replace(bounds=(0, INFINITY), is_unbounded=True)
    if node.bits != 32:
        return Range(result.bounds, result.is_unbounded, result.is_loaded, result.is_hash)
    if op in ("add", "sub", "mul", "shl", "trunc"):
        steps = (abs(k) for k in (a.constant, b.constant) if k is not None)
        is_increment = op in ("add", "sub") and any(step <= _MAX_SMALL_STEP for step in steps)
        is_unbounded = result.is_unbounded or get_magnitude(bounds) >= INFINITY
        has_growth = result.has_unbounded_growth or (is_unbounded and not is_increment)
        result = result._replace(is_int32_result=True, has_unbounded_growth=has_growth)
    term = result.signed_magnitude if result.is_int32_result else 0
    return result if result.is_loaded else result._replace(max_static_term=term)


def _apply_bound(node: Node, a: Range, bound: Range) -> Range:
    if node.op == "at_most" and node.inputs[1].op in READ_OPS and not bound.has_unbounded_growth:
        a = a._replace(has_unbounded_growth=False)  # A value below a 32-bit bound fits in 32 bits.
    if bound.is_unbounded or a.is_hash:
        return a
    lo, hi = a.bounds
    if node.op == "at_least":
        lo = max(lo, bound.bounds[0] + node.value)
        return a._replace(bounds=(lo, max(lo, hi)))
    maximum = bound.bounds[1] + node.value
    hi = maximum if a.is_unbounded else min(hi, maximum)
    return a._replace(bounds=(min(lo, hi), hi), is_unbounded=False, is_loaded=a.is_dynamic)


def _get_result_cap(node: Node, a: Range, b: Range) -> Interval | None:
    """Return the bounds of an op whose result is small however large one of its inputs is."""
    if node.op == "shr" and node.bits == 32 and b.constant == 31:
        return (-1, 0) if node.inputs[0].op == "signed" else (0, 1)
    if node.op == "rem" and not b.is_unbounded:
        return 0, max(get_magnitude(b.bounds) - 1, 0)
    if node.op == "and":
        exact = (r.bounds for r in (a, b) if not (r.is_unbounded or r.is_int32_result or r.is_hash))
        return min(((0, hi) for lo, hi in exact if lo >= 0), default=None)
    return None
