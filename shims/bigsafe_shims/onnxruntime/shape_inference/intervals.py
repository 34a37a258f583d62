"""Evaluates a size formula over intervals, for sizes that depend on data.

An operation that is not defined here raises, and the size then has no upper bound.
"""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partialmethod
from itertools import product, starmap
from typing import Any

type Operand = Interval | float
_MAX_BRANCH_COUNT = 4
# The outcomes to assume for undecided conditions, in order of evaluation.
_assumed_outcomes: ContextVar[list[bool]] = ContextVar("bigsafe_assumed_outcomes")


@dataclass(frozen=True, eq=False, slots=True)
class Interval:
    """A closed interval."""

    low: float
    high: float

    def _combine(self, function: Callable[[float, float], float], other: Operand) -> "Interval":
        return apply_monotonic(function, self, other)

    __add__ = __radd__ = partialmethod(_combine, operator.add)
    __mul__ = __rmul__ = partialmethod(_combine, operator.mul)
    __sub__ = partialmethod(_combine, operator.sub)
    __lt__ = partialmethod(_combine, operator.lt)
    __le__ = partialmethod(_combine, operator.le)
    __gt__ = partialmethod(_combine, operator.gt)
    __ge__ = partialmethod(_combine, operator.ge)

    def __rsub__(self, other: Operand) -> "Interval":
        return apply_monotonic(operator.sub, other, self)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __abs__(self) -> "Interval":
        return Interval(max(self.low, -self.high, 0), max(-self.low, self.high))

    def __pow__(self, exponent: int) -> Any:
        if exponent < 0:
            raise ArithmeticError(f"exponent {exponent} is negative")
        return math.prod([self] * exponent)

    def __floordiv__(self, other: Operand) -> "Interval":
        return divide_intervals(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Operand) -> "Interval":
        return divide_intervals(operator.floordiv, other, self)

    def __truediv__(self, other: Operand) -> "Interval":
        return divide_intervals(operator.truediv, self, other)

    def __mod__(self, other: Operand) -> "Interval":
        return to_interval(other).__rmod__(self)

    def __rmod__(self, other: Operand) -> "Interval":
        return Interval(min(self.low, 0), max(self.high, 0))

    def __eq__(self, other: object) -> Any:
        difference = apply_monotonic(operator.sub, self, other)
        return Interval(
            difference.low == difference.high == 0, difference.low <= 0 <= difference.high
        )

    def __ne__(self, other: object) -> Any:
        return 1 - (self == other)

    def __bool__(self) -> bool:
        if self.low == self.high or not self.low <= 0 <= self.high:
            return bool(self.low)
        return _assumed_outcomes.get().pop()


def to_interval(value: Operand) -> Interval:
    return value if isinstance(value, Interval) else Interval(value, value)


def apply_monotonic(function: Callable[..., float], *operands: object) -> Interval:
    """For a `function` that is monotonic in each operand, so its extrema are at endpoints."""
    endpoints = [(x.low, x.high) if isinstance(x, Interval) else (x,) for x in operands]
    values = list(starmap(function, product(*endpoints)))
    return Interval(min(values), max(values))


def divide_intervals(divide: Callable[..., float], dividend: Operand, divisor: Operand) -> Interval:
    low, high = to_interval(divisor).low, to_interval(divisor).high
    if not low <= 0 <= high:
        return apply_monotonic(divide, dividend, divisor)
    if divide is operator.truediv or low == high or not isinstance(low + high, int):
        raise ZeroDivisionError(f"the divisor lies in [{low}, {high}]")
    # An integer division by zero fails the run, so only the other divisors matter.
    nonzero = [Interval(low, -1)] * (low < 0) + [Interval(1, high)] * (high > 0)
    return _compute_hull([apply_monotonic(divide, dividend, part) for part in nonzero])


def _compute_hull(intervals: list[Interval]) -> Interval:
    return Interval(min(x.low for x in intervals), max(x.high for x in intervals))


def compute_extremum(function: Callable[..., float], *operands: Operand) -> Interval:
    """`function` is `min` or `max`."""
    intervals = list(map(to_interval, operands))
    return Interval(function(x.low for x in intervals), function(x.high for x in intervals))


def evaluate_all_branches(expression: Callable[[], Operand]) -> Interval:
    """Return the hull of `expression()` over both outcomes of each undecided condition."""
    results = []
    for outcomes in product((False, True), repeat=_MAX_BRANCH_COUNT):
        unused_outcomes = list(outcomes)
        token = _assumed_outcomes.set(unused_outcomes)
        try:
            results.append(to_interval(expression()))
        finally:
            _assumed_outcomes.reset(token)
        if len(unused_outcomes) == _MAX_BRANCH_COUNT:
            break
    return _compute_hull(results)
