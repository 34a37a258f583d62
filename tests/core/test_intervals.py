import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bigsafe.range_analysis.intervals import ARITHMETIC, LOGIC


def divide_truncating(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


REFERENCE_OPS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "div": divide_truncating,
    "rem": lambda a, b: a - b * divide_truncating(a, b),
    "min": min,
    "max": max,
    "less": operator.lt,
    "equal": operator.eq,
}


def draw_sorted_triples(minimum, maximum):
    return st.lists(st.integers(minimum, maximum), min_size=3, max_size=3).map(sorted)


@pytest.mark.parametrize("op", REFERENCE_OPS)
@settings(max_examples=100)
@given(
    a=draw_sorted_triples(-40, 40) | draw_sorted_triples(-(2**33), 2**33),
    b=draw_sorted_triples(-40, 40),
)
def test_bounds_contain_every_result(op, a, b):
    assume(b[1] >= 0 or not op.startswith("sh"))
    assume(b[1] or op not in ("div", "rem"))
    lo, hi = (ARITHMETIC | LOGIC)[op]((a[0], a[2]), (b[0], b[2]))
    assert lo <= REFERENCE_OPS[op](a[1], b[1]) <= hi
