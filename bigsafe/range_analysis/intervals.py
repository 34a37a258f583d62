"""Interval arithmetic on unbounded integers."""

from collections.abc import Callable
from functools import partial
from operator import lshift, mul, rshift

Interval = tuple[int, int]  # Both ends are included.


def get_magnitude(a: Interval) -> int:
    return max(-a[0], a[1])


def compute_hull(*intervals: Interval) -> Interval:
    return min(lo for lo, _ in intervals), max(hi for _, hi in intervals)


def _bound_monotonic(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _bound_shift(shift: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    return _bound_monotonic(shift, a, (min(max(b[0], 0), 64), min(max(b[1], 0), 64)))


def _bound_bitwise(a: Interval, b: Interval) -> Interval:
    power = 1 << max(get_magnitude(a), get_magnitude(b)).bit_length()
    return -power if min(a[0], b[0]) < 0 else 0, power - 1


def _bound_div(a: Interval, b: Interval) -> Interval:
    if b[0] < 0:
        return -get_magnitude(a), get_magnitude(a)
    return _bound_monotonic(lambda x, y: abs(x) // max(y, 1) * (1 if x >= 0 else -1), a, b)


def _bound_rem(a: Interval, b: Interval) -> Interval:
    maximum = max(get_magnitude(b) - 1, 0)
    return max(min(a[0], 0), -maximum), min(max(a[1], 0), maximum)


def _bound_and(a: Interval, b: Interval) -> Interval:
    masks = [hi for lo, hi in (a, b) if lo >= 0]
    return (0, min(masks)) if masks else (_bound_bitwise(a, b)[0], max(a[1], b[1]))


def _bound_or(a: Interval, b: Interval) -> Interval:
    lo, hi = _bound_bitwise(a, b)
    return lo, min(hi, max(a[1], 0) + max(b[1], 0)) if lo == 0 else hi


ARITHMETIC: dict[str, Callable[[Interval, Interval], Interval]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": partial(_bound_monotonic, mul),
    "wide_mul": partial(_bound_monotonic, mul),
    "shl": partial(_bound_shift, lshift),
    "shr": partial(_bound_shift, rshift),
    "div": _bound_div,
    "rem": _bound_rem,
    "min": partial(_bound_monotonic, min),
    "max": partial(_bound_monotonic, max),
    "and": _bound_and,
    "or": _bound_or,
    "xor": _bound_or,
    "counter": lambda a, b: (a[0], max(a[0], b[1] - 1)),
    "trunc": lambda a, _: a,
}

# True is (1, 1), false is (0, 0), and unknown is (0, 1).
LOGIC: dict[str, Callable[[Interval, Interval], Interval]] = {
    "less": lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1])),
    "equal": lambda a, b: (int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])),
    "logical_and": lambda a, b: (a[0] & b[0], a[1] & b[1]),
    "logical_or": lambda a, b: (a[0] | b[0], a[1] | b[1]),
}
